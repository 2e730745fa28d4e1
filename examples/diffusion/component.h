#pragma once

#include <string>
#include <utility>

#include "dt/empty.h"
#include "dt/weights.h"
#include "examples/data/digest.h"
#include "examples/diffusion/files/results.h"
#include "examples/diffusion/files/source.h"

namespace dt::examples {

template <typename Model, typename Options>
[[nodiscard]] Model build_empty(const Options& options) {
  const BuildEmpty empty;
  return Model(options);
}

/// Holds a model that holds no memory yet, and the checked files that will fill it.
template <typename Model>
struct Component {
  /// `empty` is built from `Model::read_options(source.config)`.
  Component(Part source, const Model& empty)
      : part(std::move(source)), model(empty), weights(part.open_weights(model)) {}
  explicit Component(const Part& source) : Component(source, build_empty<Model>(Model::read_options(source.config))) {}
  Component(const ModelSource& source, const std::string& name) : Component(source.part(name)) {}

  /// Changes when the model does.
  [[nodiscard]] Digest digest() const { return part.digest(weights); }

  [[nodiscard]] SavedPart saved() const { return saved(weights); }
  [[nodiscard]] SavedPart saved(Weights trained) const { return {part.name, model, std::move(trained)}; }

  Part part;
  Model model;
  Weights weights;
};

} // namespace dt::examples
