# What dt's own build and its installed package both ask about a LibTorch.

# The folder that the user has named, or nothing. DT_TORCH_DIR is taken at its word, so that a wrong one is an error.
function(dt_named_libtorch result)
  foreach(folder IN ITEMS "${DT_TORCH_DIR}" "$ENV{DT_TORCH_DIR}")
    if(folder)
      set(${result} "${folder}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
  set(${result} "" PARENT_SCOPE)
  string(REPLACE ":" ";" environment_prefixes "$ENV{CMAKE_PREFIX_PATH}")
  # find_package(Torch) sets the first. torch.utils.cmake_prefix_path names <torch>/share/cmake.
  foreach(prefix IN LISTS TORCH_INSTALL_PREFIX CMAKE_PREFIX_PATH environment_prefixes)
    foreach(folder "${prefix}" "${prefix}/../..")
      if(EXISTS "${folder}/lib/libtorch_cpu.so")
        set(${result} "${folder}" PARENT_SCOPE)
        return()
      endif()
    endforeach()
  endforeach()
endfunction()

# As in 2.16.0, or nothing.
function(dt_libtorch_version result folder)
  set(file "${folder}/share/cmake/Torch/TorchConfigVersion.cmake")
  set(line "")
  if(EXISTS "${file}")
    file(STRINGS "${file}" line REGEX "^set\\(PACKAGE_VERSION \"" LIMIT_COUNT 1)
  endif()
  string(REGEX REPLACE ".*\"(.*)\".*" "\\1" version "${line}")
  set(${result} "${version}" PARENT_SCOPE)
endfunction()
