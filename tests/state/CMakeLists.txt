dt_test(state_test PCH RANKS 1 3 LIBRARIES dt dt_comm dt_nccl_stand_in dt_simulator
        SOURCES ../runtime/main.cpp ../runtime/support.cpp activations_test.cpp eight_bit_test.cpp)
