#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "dt/interop.h"
#include "runtime/autograd/host_activations.h"

namespace dt::runtime {

/// The tensors that autograd has saved through a binding's hooks. They stay on the device while it has room. Once it
/// has run short, no more are kept there than were left then, and the oldest go to the host while forward goes on.
class SavedActivations {
 public:
  /// With Offload::Cpu all go to the host, and with Offload::None none does.
  SavedActivations(const RankContext& rank, HostActivations& host, Offload where);

  [[nodiscard]] std::shared_ptr<interop::SavedTensor> save(const at::Tensor& tensor, bool is_parameter);
  /// Sends at least that many bytes to the host, if there are as many. Returns whether it has freed any.
  [[nodiscard]] bool give_way(std::int64_t bytes);
  /// Whether saved tensors come here at all.
  [[nodiscard]] bool is_used() const { return is_used_; }

 private:
  class Saved;
  /// The saved tensors over one storage.
  struct Group {
    std::int64_t bytes = 0;
    std::vector<std::shared_ptr<Saved>> members;
  };

  /// Returns, oldest first, those whose storage nothing else holds, and that would so be freed.
  [[nodiscard]] std::vector<Group> find_movable();
  /// Starts to move the oldest, until at most `room` bytes stay.
  void move_beyond(const std::vector<Group>& movable, std::int64_t room);
  /// Frees what has been sent off. The computing stream then waits for those downloads.
  bool finish_moves();

  RankContext rank_;
  HostActivations& host_;
  bool may_move_;
  bool is_used_ = false;
  std::recursive_mutex mutex_;
  std::deque<std::weak_ptr<Saved>> on_device_;
  std::size_t size_after_pruning_ = 0;
  std::vector<std::weak_ptr<Saved>> leaving_;
  std::optional<std::int64_t> room_;
  std::int64_t saved_since_look_ = 0;
};

} // namespace dt::runtime
