#include "base/team.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>

#include <numeric>
#include <vector>

namespace dt {

// at::parallel_for is serial unless its caller is built with OpenMP, whereas an iterator's loop is LibTorch's own.
void for_each_on_team(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  std::vector<std::int64_t> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  const at::Tensor all = at::from_blob(indices.data(), {count}, at::kLong);
  const auto run = [&](char** data, const std::int64_t* /*strides*/, std::int64_t size, std::int64_t /*rows*/) {
    for (std::int64_t i = 0; i < size; ++i) {
      task(reinterpret_cast<const std::int64_t*>(data[0])[i]);
    }
  };
  at::TensorIteratorConfig().add_const_input(all).build().for_each(run, /*grain_size=*/1);
}

} // namespace dt
