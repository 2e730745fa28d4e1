target_sources(dt PRIVATE exposed_optimizer.cpp interop.cpp)
