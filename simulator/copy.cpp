#include "simulator/copy.h"

#include "simulator/machine.h"
#include "simulator/twins.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

namespace dt::sim {
namespace {

constexpr const char* kCopy = "aten::copy_";

/// Whether copying one tensor's bytes as a single run gives the other its values.
bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
  const bool same_layout =
      (a.is_contiguous() && b.is_contiguous()) || (a.is_non_overlapping_and_dense() && a.strides() == b.strides());
  return same_layout && a.sizes() == b.sizes() && a.dtype() == b.dtype() && a.is_conj() == b.is_conj() &&
         a.is_neg() == b.is_neg();
}

at::Tensor dense_like(const at::Tensor& tensor, c10::Device where) {
  const auto options = at::TensorOptions(where).dtype(tensor.dtype());
  return tensor.is_non_overlapping_and_dense() ? at::empty_strided(tensor.sizes(), tensor.strides(), options)
                                               : at::empty(tensor.sizes(), options);
}

bool computes(const at::Tensor& destination) {
  return !machine().options().shapes_only || destination.numel() == 1;
}

void copy_on_host(const at::Tensor& source, const at::Tensor& destination) {
  if (computes(destination)) {
    destination.copy_(source);
  }
}

void copy_on_device(const at::Tensor& source, const at::Tensor& destination) {
  const std::array uses{Use{region_of(source, kCopy), false}, Use{region_of(destination, kCopy), true}};
  machine().check_resident(kCopy, uses);
  Twins twins(device(), c10::kCPU, /*adopt=*/nullptr); // A copy makes no storage.
  copy_on_host(twins.twin_of(source), twins.twin_of(destination));
  const auto bytes = static_cast<double>(source.nbytes() + destination.nbytes());
  machine().run_kernel(kCopy, bytes / machine().options().profile.memory_bytes, uses);
}

// The link carries plain runs of bytes. Like LibTorch on CUDA, any other copy goes through a temporary: on the device
// if the host is not to wait, otherwise on the host.

void upload(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  if (same_bytes(source, destination)) {
    machine().transfer(Lane::Upload, region_of(source, kCopy), region_of(destination, kCopy), non_blocking);
    return;
  }
  at::Tensor host = source;
  if (!non_blocking || !source.is_non_overlapping_and_dense() || source.is_conj() || source.is_neg()) {
    host = dense_like(destination, c10::kCPU);
    copy_on_host(source, host);
  }
  const at::Tensor landing = same_bytes(host, destination) ? destination : dense_like(host, device());
  machine().transfer(Lane::Upload, region_of(host, kCopy), region_of(landing, kCopy), non_blocking);
  if (!landing.is_same(destination)) {
    copy_on_device(landing, destination);
  }
}

void download(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  if (same_bytes(source, destination)) {
    machine().transfer(Lane::Download, region_of(destination, kCopy), region_of(source, kCopy), non_blocking);
    return;
  }
  const bool direct =
      non_blocking && destination.is_non_overlapping_and_dense() && !destination.is_conj() && !destination.is_neg();
  const at::Tensor host = direct ? destination : dense_like(source, c10::kCPU);
  at::Tensor packed = source;
  if (!same_bytes(source, host)) {
    packed = dense_like(host, device());
    copy_on_device(source, packed);
  }
  machine().transfer(Lane::Download, region_of(host, kCopy), region_of(packed, kCopy), non_blocking);
  if (!direct) {
    copy_on_host(host, destination);
  }
}

} // namespace

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  TORCH_CHECK(at::is_expandable_to(source.sizes(), destination.sizes()), "sim: cannot copy a tensor of shape ",
              source.sizes(), " into one of shape ", destination.sizes());
  if (destination.numel() == 0) {
    return destination;
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (source.is_cpu()) {
    upload(source, destination, non_blocking);
  } else if (destination.is_cpu()) {
    download(source, destination, non_blocking);
  } else {
    copy_on_device(source, destination);
  }
  return destination;
}

} // namespace dt::sim
