#include "simulator/twins.h"

#include <numeric>

namespace dt::sim {
namespace {

at::Tensor tensor_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey backend) {
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(backend), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  if (model.is_conj() || model.is_neg()) {
    tensor._set_conj(model.is_conj());
    tensor._set_neg(model.is_neg());
  }
  return tensor;
}

} // namespace

Region region_of(const at::Tensor& tensor, const char* operation) {
  const Address base = address_of(tensor.storage().data());
  const std::size_t element = tensor.itemsize();
  TORCH_CHECK(base != 0, "sim: ", operation, " was given a tensor of shape ", tensor.sizes(),
              " whose storage is paged out (its pointer is null)");
  TORCH_CHECK(base % element == 0, "sim: ", operation, " was given a misaligned address for ", tensor.dtype());
  const Address begin = base + tensor.storage_offset() * element;
  if (tensor.is_non_overlapping_and_dense()) {
    return {begin, begin + tensor.numel() * element};
  }

  c10::SmallVector<std::pair<std::size_t, std::size_t>, 6> dimensions; // Stride in bytes, and size.
  for (std::int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1 && tensor.stride(d) > 0) {
      dimensions.emplace_back(tensor.stride(d) * element, tensor.size(d));
    }
  }
  std::ranges::sort(dimensions);
  Region region{begin, begin + element, 0, element};
  for (const auto& [stride, size] : dimensions) {
    region.end += stride * (size - 1);
    if (region.period == 0 && stride <= region.width) {
      region.width = region.bytes();
    } else {
      region.period = std::gcd(region.period, stride);
    }
  }
  return region;
}

void check_host_operand(const c10::FunctionSchema& schema, std::size_t index, const c10::IValue& argument,
                        const at::Tensor& tensor, c10::Device device, bool takes_numbers) {
  const c10::Argument& declared = schema.arguments()[index];
  const bool writes = declared.alias_info() != nullptr && declared.alias_info()->isWrite();
  const bool number = takes_numbers && argument.isTensor() && tensor.dim() == 0 && !writes;
  TORCH_CHECK(tensor.is_cpu() && (number || argument.isOptionalTensorList()),
              "Expected all tensors to be on the same device, but ", schema.name(), " found ", declared.name(), " on ",
              tensor.device(), " and others on ", device);
}

torch::jit::Stack Twins::twins_of(c10::ArrayRef<c10::IValue> arguments) {
  torch::jit::Stack call;
  call.reserve(arguments.size());
  for (const c10::IValue& value : arguments) {
    if (value.isDevice()) {
      call.emplace_back(c10::Device(type_));
    } else if (value.isStorage()) {
      TORCH_CHECK(value.toStorage().device_type() == device_.type(),
                  "sim: a device tensor cannot take a host's storage");
      call.emplace_back(twin_of(value.toStorage()));
    } else {
      call.push_back(map_tensors(
          value, [&](const at::Tensor& t) { return t.device().type() == device_.type() ? twin_of(t) : t; }));
    }
  }
  return call;
}

c10::Storage Twins::twin_of(const c10::Storage& storage) {
  for (const auto& pair : storages_) {
    if (pair.original.is_alias_of(storage)) {
      return pair.twin;
    }
  }
  void* data = type_ == c10::kMeta ? nullptr : storage.data_ptr().get();
  c10::Storage twin({}, storage.nbytes(), c10::DataPtr(data, type_), c10::GetAllocator(type_), storage.resizable());
  storages_.push_back({storage, twin});
  return twin;
}

at::Tensor Twins::twin_of(const at::Tensor& tensor) {
  for (const auto& pair : tensors_) {
    if (pair.original.is_same(tensor)) {
      return pair.twin;
    }
  }
  const auto backend = type_ == c10::kMeta ? c10::DispatchKey::Meta : c10::DispatchKey::CPU;
  at::Tensor twin = tensor_like(tensor, twin_of(tensor.storage()), backend);
  tensors_.push_back({tensor, twin});
  return twin;
}

at::Tensor Twins::original_of(const at::Tensor& twin) {
  c10::Storage storage = original_of(twin.storage());
  for (const auto& pair : tensors_) {
    if (!pair.twin.is_same(twin)) {
      continue;
    }
    const at::Tensor& original = pair.original;
    if (!storage.is_alias_of(original.storage())) {
      original.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
    }
    if (original.sizes() != twin.sizes() || original.strides() != twin.strides() ||
        original.storage_offset() != twin.storage_offset()) {
      original.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
    }
    return original;
  }
  return tensor_like(twin, std::move(storage), c10::computeDispatchKey(std::nullopt, at::kStrided, device_));
}

c10::Storage Twins::original_of(const c10::Storage& twin) {
  for (const auto& pair : storages_) {
    if (!pair.twin.is_alias_of(twin)) {
      continue;
    }
    if (twin.nbytes() != pair.original.nbytes()) {
      pair.original.set_data_ptr_noswap(adopt_(twin));
      pair.original.set_nbytes(twin.nbytes());
    }
    return pair.original;
  }
  c10::Storage original({}, twin.nbytes(), adopt_(twin), c10::GetAllocator(device_.type()), /*resizable=*/true);
  storages_.push_back({original, twin});
  return original;
}

} // namespace dt::sim
