pkg_check_modules(DT_CODECS REQUIRED IMPORTED_TARGET GLOBAL vips>=8.14 lcms2)

# It is a library of its own, since its loops over pixels are worth optimising in full.
add_library(dt_images STATIC
  bmp.cpp formats.cpp image.cpp profile.cpp resize.cpp sheet.cpp simple_formats.cpp stated_colours.cpp vips.cpp)
target_link_libraries(dt_images PRIVATE dt_system PkgConfig::DT_CODECS)
dt_target(dt_images)
