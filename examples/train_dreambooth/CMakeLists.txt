target_sources(dt_trainers PRIVATE
  class_images.cpp
  learner.cpp
  options.cpp
  pictures.cpp
  task.cpp
  train_dreambooth.cpp)
