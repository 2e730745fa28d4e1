target_sources(dt PRIVATE interop.cpp)
