#pragma once

#include <ATen/core/ivalue.h>

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <vector>

namespace c10 {
class OperatorHandle;
} // namespace c10

namespace dt::runtime {

/// Says how much of its matrix products, convolutions and attention each call of dt::recompute may keep, so that its
/// second run need not compute them. The newest one that has been set counts, since dt::recompute is given no engine.
class ProductAllowance {
 public:
  /// The bytes of the inputs of all calls, and of those of their products that are worth keeping.
  struct Totals {
    std::int64_t inputs = 0;
    std::int64_t products = 0;
  };

  ProductAllowance() = default;
  ~ProductAllowance();
  ProductAllowance(const ProductAllowance&) = delete;
  ProductAllowance& operator=(const ProductAllowance&) = delete;

  /// A call may keep this multiple of the bytes of its inputs. No operator may be running on another thread.
  void set(double multiple);
  /// Later calls keep nothing. Returns whether earlier ones could.
  bool revoke() { return multiple_.exchange(0) > 0; }
  [[nodiscard]] Totals take_totals() { return {inputs_.exchange(0), products_.exchange(0)}; }

 private:
  friend class KeptProducts;

  std::atomic<double> multiple_ = 0;
  std::atomic<std::int64_t> inputs_ = 0;
  std::atomic<std::int64_t> products_ = 0;
};

/// The products that one recomputed call keeps: within its allowance, those with the most arithmetic for a byte. The
/// second run is given them below autograd, so its graph and its gradients are what they would have been, bit for bit.
class KeptProducts {
 public:
  /// Returns null if there is no allowance.
  [[nodiscard]] static std::unique_ptr<KeptProducts> for_call(const std::vector<at::Tensor>& inputs);
  KeptProducts(ProductAllowance& allowance, std::int64_t room);

  /// While it lives, this thread's products are those of one run. `products` may be null.
  class Run {
   public:
    explicit Run(KeptProducts* products);
    ~Run();
    Run(const Run&) = delete;
    Run& operator=(const Run&) = delete;

   private:
    KeptProducts* outer_;
  };

  /// Ends the first run, and hands over the tensors that were kept.
  [[nodiscard]] std::vector<at::Tensor> take();
  /// Comes before a second run, which may write to these tensors.
  void give_back(std::vector<at::Tensor> tensors);

  /// Runs the operator, or answers for it.
  void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, std::vector<c10::IValue>& stack);

 private:
  struct Product {
    /// This many products came before it in the run.
    std::int64_t place = 0;
    /// These two tell that the second run is asking for the same thing.
    const void* op = nullptr;
    std::vector<std::int64_t> sizes;
    std::int64_t depth = 0;
    std::int64_t bytes = 0;
    std::vector<c10::IValue> results;
    /// Where the tensors belong among the results, while they are away.
    std::vector<std::size_t> slots;
  };

  /// Drops the cheapest products to make room for this one, unless they save as much arithmetic as it would.
  [[nodiscard]] bool make_room(const Product& product);

  /// It is null once the first run has ended.
  ProductAllowance* allowance_;
  std::int64_t room_;
  std::int64_t next_place_ = 0;
  /// This is operators_repeated() at the start of the run.
  std::int64_t repeats_before_;
  std::list<Product> products_;
};

} // namespace dt::runtime
