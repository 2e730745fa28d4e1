# Each target has two programs. replay_<name> is a test: it gives the product's code every file in inputs/<name>, which
# holds the seeds and what fuzzing has found. fuzz_<name> is built by scripts/fuzz alone.

add_library(fuzz_harness OBJECT harness.cpp)
add_library(fuzz_replay OBJECT replay.cpp)
add_library(fuzz_coverage OBJECT EXCLUDE_FROM_ALL coverage.cpp)
target_include_directories(fuzz_harness PUBLIC ${PROJECT_SOURCE_DIR}/runtime/include)
dt_target(fuzz_harness GLUE)
dt_target(fuzz_replay GLUE)

file(GLOB runtimes /usr/lib/llvm-*/lib/clang/*/lib/linux/libclang_rt.fuzzer-${CMAKE_SYSTEM_PROCESSOR}.a)
list(POP_BACK runtimes libfuzzer)
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize=vptr -fno-sanitize-recover=all)

# dt_fuzz(<name> LIBRARIES <target>... PARSERS <pattern>... [NEEDS <target>...])
#
# The fuzzer compiles PARSERS again with the sanitizers, and takes the rest from NEEDS.
function(dt_fuzz name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LIBRARIES;PARSERS;NEEDS")
  add_executable(replay_${name} ${name}.cpp)
  target_link_libraries(replay_${name} PRIVATE fuzz_harness fuzz_replay ${arg_LIBRARIES})
  dt_target(replay_${name} GLUE)
  add_test(NAME replay_${name} COMMAND replay_${name} ${CMAKE_CURRENT_SOURCE_DIR}/inputs/${name})

  if(libfuzzer)
    list(TRANSFORM arg_PARSERS PREPEND ${PROJECT_SOURCE_DIR}/)
    file(GLOB parsers ${arg_PARSERS})
    add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${name}.cpp ${parsers})
    target_link_libraries(fuzz_${name} PRIVATE fuzz_harness fuzz_coverage ${libfuzzer} ${arg_NEEDS})
    dt_target(fuzz_${name})
    set_target_properties(fuzz_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # Or the linter would see them twice.
    target_compile_options(fuzz_${name} PRIVATE ${sanitizers} -fsanitize-coverage=trace-pc,trace-cmp -Og -g1 -w
                           -D_GLIBCXX_ASSERTIONS)
    target_link_options(fuzz_${name} PRIVATE ${sanitizers} LINKER:--wrap=__sanitizer_cov_trace_pc LINKER:--as-needed)
  endif()
endfunction()

find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS program_options)
pkg_check_modules(DT_FUZZED REQUIRED IMPORTED_TARGET icu-i18n icu-uc libxxhash yaml-cpp)

dt_fuzz(images LIBRARIES dt_images
        PARSERS examples/images/*.cpp
        NEEDS dt_system PkgConfig::DT_CODECS)
dt_fuzz(lists LIBRARIES dt_trainers
        PARSERS base/text*.cpp base/json.cpp examples/data/*_rows.cpp examples/data/names.cpp examples/data/split.cpp
                base/files.cpp
        NEEDS PkgConfig::DT_FUZZED)
dt_fuzz(tokenizers LIBRARIES dt_tokenizers
        PARSERS examples/diffusion/tokenizers/*.cpp
        NEEDS dt_base dt_text PkgConfig::DT_FUZZED PkgConfig::SENTENCEPIECE)
dt_fuzz(weights LIBRARIES dt_trainers
        PARSERS base/safetensors.cpp base/weights.cpp runtime/checkpoint/manifest.cpp
                examples/diffusion/models/config_file.cpp examples/diffusion/files/single_file.cpp
                examples/diffusion/files/original_keys.cpp examples/diffusion/families/*.cpp
        NEEDS dt_trainers PkgConfig::DT_FUZZED)
dt_fuzz(launcher LIBRARIES dt_launcher
        PARSERS launcher/accelerate.cpp launcher/choices.cpp launcher/command_line.cpp launcher/config*.cpp
                launcher/deepspeed.cpp launcher/job.cpp launcher/programs.cpp launcher/reader.cpp
                base/config.cpp base/spelling.cpp
        NEEDS Boost::program_options dt_base dt_text PkgConfig::DT_FUZZED)
