target_sources(dt PRIVATE disk_prefetcher.cpp forecast.cpp model.cpp model_files.cpp model_inventory.cpp
  module_tensors.cpp packing.cpp paged_storage.cpp pager.cpp pager_writes.cpp weight_cache_sizer.cpp weight_fetcher.cpp)
