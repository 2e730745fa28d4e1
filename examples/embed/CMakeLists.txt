cmake_minimum_required(VERSION 3.22)
project(letters LANGUAGES CXX)

if(NOT TARGET dt::dt) # A project around this one may have added dt's sources.
  find_package(dt 0.1 REQUIRED)
endif()

add_executable(letters main.cpp)
target_link_libraries(letters PRIVATE dt::dt)
