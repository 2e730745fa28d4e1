add_executable(crowded_card crowded_card.cpp)
target_link_libraries(crowded_card PRIVATE dt_trainers)
dt_target(crowded_card PCH)
