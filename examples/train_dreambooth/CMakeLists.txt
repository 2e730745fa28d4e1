target_sources(dt_trainers PRIVATE
  class_images.cpp
  earlier_lora.cpp
  image_set.cpp
  learner.cpp
  options.cpp
  train_dreambooth.cpp)
