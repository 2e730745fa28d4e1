#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace dt::offload {

enum class Element : std::uint8_t { Fp32, Bf16, Fp16 };

/// The kernels are compiled once for each of these.
enum class InstructionSet : std::uint8_t { Avx512, Avx2, Neon, Portable };

/// Lists the sets that this processor can run, fastest first. There is at least one.
[[nodiscard]] std::vector<InstructionSet> supported_instruction_sets();
[[nodiscard]] std::string_view name_of(InstructionSet set);

/// A run of weights with their optimizer state, in host memory. What `rest` holds depends on the weights' type:
///
///   Fp32  nothing (null): the weight is the master.
///   Bf16  an int16 for each weight: master's bits = (weight's bits << 16) + rest. The weight is the master rounded
///         with ties away from zero; ties to even would need a rest of +32768.
///         Or nothing (null), beside coded moments: there is no master, and an update rounds stochastically.
///   Fp16  the fp32 master. The weight is the master rounded to nearest even.
struct MasterWeights {
  Element element = Element::Fp32;
  void* weight = nullptr;
  void* rest = nullptr;
  std::int64_t count = 0;
};

/// Whole blocks of one parameter's moments. See Note [8-bit moments].
struct CodedMoments {
  std::int8_t* exp_avg = nullptr;
  std::uint8_t* exp_avg_sq = nullptr;
  float* exp_avg_scale = nullptr;
  float* exp_avg_sq_scale = nullptr;
  /// The first element has this index within its parameter.
  std::int64_t first = 0;
};

/// A run's elements are updated with the same settings.
struct AdamWRun {
  MasterWeights master;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
  /// Coded moments take the place of exp_avg and exp_avg_sq, in all of a call's runs or in none.
  std::optional<CodedMoments> coded;
  /// The gradient is of the weights' type, or fp32.
  const void* gradient = nullptr;
  Element gradient_element = Element::Fp32;
  /// This factor unscales and clips the gradient in one.
  double gradient_factor = 1;
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  /// Steps count from 1.
  std::int64_t step = 1;
};

/// The optimizer's arithmetic on the host: threaded, and vectorised for the processor that it finds. Results do not
/// depend on the number of threads, nor an element's update on where a run is cut. One call at a time; each blocks.
class HostKernels {
 public:
  /// `threads` includes the caller. The others sleep between calls.
  explicit HostKernels(int threads);
  /// Throws std::invalid_argument unless `set` is supported.
  HostKernels(int threads, InstructionSet set);
  /// Has no threads of its own. The function calls a task for each index up to a count, like ThreadPool::for_each.
  using ForEach = std::function<void(std::int64_t, const std::function<void(std::int64_t)>&)>;
  explicit HostKernels(ForEach for_each);
  ~HostKernels();
  HostKernels(const HostKernels&) = delete;
  HostKernels& operator=(const HostKernels&) = delete;

  /// Makes one pass over the memory, which reads the gradient, and updates moments, masters and weights.
  void adamw(std::span<const AdamWRun> runs);

  /// The sum is not finite if an element is not.
  [[nodiscard]] double sum_of_squares(const void* values, Element element, std::int64_t count);

  /// `sum = (overwrite ? 0 : sum) + factor * addend`, added in fp32. Returns the sum of squares of what it stored.
  /// `sum` is of the addend's type, or fp32.
  double accumulate(void* sum, Element sum_element, const void* addend, Element addend_element, std::int64_t count,
                    float factor, bool overwrite);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Sets weights and rest from fp32 masters, and the reverse. Exact, but for a NaN's payload and for bf16 without a
/// rest. Any thread may call them.
void store_masters(const MasterWeights& to, const float* masters);
void load_masters(const MasterWeights& from, float* masters);

} // namespace dt::offload
