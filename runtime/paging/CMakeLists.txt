target_sources(dt PRIVATE forecast.cpp model.cpp model_inventory.cpp module_tensors.cpp operator_hook.cpp
                          paged_storage.cpp pager.cpp pager_writes.cpp weight_cache_sizer.cpp write_set.cpp)
