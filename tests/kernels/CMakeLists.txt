dt_test(kernels_test SOURCES coded_test.cpp scalar_test.cpp libtorch_test.cpp LIBRARIES dt_kernels GTest::gtest_main)
