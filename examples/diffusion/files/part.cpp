#include "examples/diffusion/files/source.h"

namespace dt::examples {

Weights Part::open_weights(const diffusion::Model& model) const {
  return model.open_weights(path, variant);
}

Digest Part::digest() const {
  return digest_of(digest_of_folder(path) + variant);
}

} // namespace dt::examples
