target_sources(dt PRIVATE autograd_link.cpp exposed_optimizer.cpp gradient_flow.cpp host_activations.cpp loss_scale.cpp
                          recompute.cpp)
