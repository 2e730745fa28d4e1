dt_test(state_test PCH RANKS 1 3 LIBRARIES runtime_test_main
        SOURCES activations_test.cpp eight_bit_test.cpp extension_test.cpp interop_test.cpp kept_products_test.cpp
                loan_test.cpp update_test.cpp)
