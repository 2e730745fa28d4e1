file(GLOB families CONFIGURE_DEPENDS *.cpp)
target_sources(dt_trainers PRIVATE ${families})
