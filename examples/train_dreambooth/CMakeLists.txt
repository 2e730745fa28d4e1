target_sources(dt_trainers PRIVATE
  class_images.cpp
  image_set.cpp
  learner.cpp
  options.cpp
  train_dreambooth.cpp)
