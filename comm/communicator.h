#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>

#include "comm/pieces.h"
#include "comm/world.h"

namespace dt::comm {

/// Collectives on flat, contiguous tensors of one device. A buffer has one equal slice for each rank.
///
/// All ranks make the same calls in the same order, from one thread at a time. A call is ordered on the current
/// stream, like an operator: once it returns, an event recorded there marks its end. No call allocates device memory.
class Communicator {
 public:
  virtual ~Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// Reads this rank's slice of `buffer`, and fills the others.
  void all_gather(const at::Tensor& buffer);

  /// Leaves `scale` times the sum over ranks in this rank's slice of `buffer`; the other slices become unspecified.
  /// The sum is taken in fp32 in rank order and rounded once, so every back end gives the same bits. Only
  /// choose_order() can change that order.
  /// `scratch` is a byte tensor of at least scratch_bytes(), and may be undefined where that is 0.
  void reduce_scatter(const at::Tensor& buffer, const at::Tensor& scratch, double scale);

  /// Takes the same sum into `result`, for a buffer of one such slice a rank that is given in pieces of the same type.
  /// It needs sums_pieces(), and then saves packing them. Each rank may choose either form.
  void reduce_scatter(const at::Tensor& result, Pieces pieces, double scale);
  [[nodiscard]] virtual bool sums_pieces() const { return device_.is_cpu() && world_.size() == 1; }

  /// Calls reduce_scatter, and then all_gather.
  void all_reduce(const at::Tensor& buffer, const at::Tensor& scratch, double scale);

  [[nodiscard]] std::int64_t scratch_bytes(std::int64_t numel, at::ScalarType dtype) const;

  /// Collective, before any scratch is sized. Unless some rank `needs_rank_order`, a transport that can sum by itself
  /// does so from now on, in fp32 and in an order of its own, wherever fewer bytes then pass between machines.
  void choose_order(bool needs_rank_order);

  /// Throws if an earlier call has failed since it returned, or has outlasted the timeout. Poll it while idle.
  virtual void check() = 0;

  /// Names the transport, and the reason for it where that is not obvious, for the user to read.
  [[nodiscard]] virtual std::string description() const = 0;

 protected:
  Communicator(World& world, at::Device device) : world_(world), device_(device) {}
  [[nodiscard]] World& world() const { return world_; }
  [[nodiscard]] at::Device device() const { return device_; }

 private:
  // A back end provides these. Arguments are checked byte tensors, never empty, in a world of two ranks or more.
  virtual void gather_bytes(const at::Tensor& buffer) = 0;
  /// Slice r of `send` goes to rank r, and slice r of `receive` comes from it. This rank's own slice is neither read
  /// nor written.
  virtual void exchange_bytes(const at::Tensor& receive, const at::Tensor& send) = 0;
  /// It is called only where sums_pieces() is true, which may be in a world of one.
  virtual void sum_pieces(const at::Tensor& result, Pieces pieces, float scale);
  /// Leaves the sum over ranks in this rank's slice of an fp32 buffer. It is called only where can_sum() is true.
  virtual void sum_floats(const at::Tensor& buffer);
  [[nodiscard]] virtual bool can_sum() const { return false; }

  [[nodiscard]] bool transport_sums(at::ScalarType dtype) const;
  void check_tensor(const at::Tensor& tensor) const;
  void check_buffer(const at::Tensor& buffer) const;

  World& world_; // It must outlive the communicator.
  at::Device device_;
  /// The most ranks of any machine, or 0 while sums must be in rank order.
  std::int64_t ranks_per_machine_ = 0;
};

/// Collective. Chooses NCCL where each rank has a GPU of its own, shared memory for the CPU ranks of one machine,
/// otherwise MPI.
[[nodiscard]] std::unique_ptr<Communicator> connect(World& world, at::Device device);

} // namespace dt::comm
