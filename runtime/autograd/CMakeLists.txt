target_sources(dt PRIVATE gradient_flow.cpp gradient_tap.cpp host_activations.cpp kept_products.cpp loss_scale.cpp
                          recompute.cpp saved_activations.cpp)
