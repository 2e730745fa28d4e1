pkg_check_modules(DT_CODECS REQUIRED IMPORTED_TARGET libpng libjpeg libwebp libwebpdemux)

# Apart from the rest, since its loops over pixels are worth optimising in full.
add_library(dt_images STATIC
  bmp.cpp image.cpp jpeg.cpp png.cpp resize.cpp sheet.cpp webp.cpp)
target_link_libraries(dt_images PRIVATE dt_system PkgConfig::DT_CODECS)
dt_target(dt_images)
