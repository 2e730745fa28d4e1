target_sources(dt PRIVATE allotter.cpp child.cpp product_search.cpp estimate.cpp hardware_budget.cpp host_relief.cpp plan.cpp rehearsal.cpp report.cpp script_plan.cpp search.cpp trial.cpp)
target_link_libraries(dt PRIVATE dt_simulator $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
