file(READ client.py script)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS client.py)
configure_file(client.cpp.in client.cpp @ONLY)

target_sources(dt_trainers PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/client.cpp
  helper.cpp
  hub.cpp
  options.cpp
  services.cpp
  tensorboard.cpp
  upload.cpp)
