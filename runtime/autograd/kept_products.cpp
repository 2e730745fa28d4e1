#include "runtime/autograd/kept_products.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/paging/paged_storage.h"

namespace dt::runtime {
namespace {

/// Every operator passes this key, after autocast and autograd, and only factories have a kernel of their own there.
constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;

constexpr std::array kProducts{"addmm",
                               "bmm",
                               "convolution",
                               "mm",
                               "_scaled_dot_product_cudnn_attention",
                               "_scaled_dot_product_efficient_attention",
                               "_scaled_dot_product_flash_attention",
                               "_scaled_dot_product_flash_attention_for_cpu"};

/// With fewer multiplications for each element, a GPU computes a result about as fast as it copies one.
constexpr std::int64_t kLeastDepth = 512;

std::atomic<ProductAllowance*> newest = nullptr;

KeptProducts*& running() {
  thread_local KeptProducts* products = nullptr; // NOLINT(misc-const-correctness): callers assign to it.
  return products;
}

/// Counts the multiplications behind each element of the result. It is 0 for an operator that draws random numbers,
/// since leaving that out would change all later draws.
std::int64_t depth_of(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  if (const auto dropout = schema.argumentIndexWithName("dropout_p")) {
    return arguments[*dropout].toDouble() > 0 ? 0 : 2 * arguments[1].toTensor().size(-2);
  }
  const at::Tensor& second = arguments[1].toTensor();
  if (schema.name() == "aten::convolution") {
    return second.numel() / std::max<std::int64_t>(second.size(0), 1);
  }
  return schema.name() == "aten::addmm" ? second.size(-1) : arguments[0].toTensor().size(-1);
}

std::vector<std::int64_t> sizes_of(c10::ArrayRef<c10::IValue> arguments) {
  std::vector<std::int64_t> sizes;
  for (const c10::IValue& argument : arguments.slice(0, 2)) {
    sizes.insert(sizes.end(), argument.toTensor().sizes().begin(), argument.toTensor().sizes().end());
  }
  return sizes;
}

void redispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (KeptProducts* const products = running()) {
    products->call(op, keys, *stack);
  } else {
    redispatch(op, keys, stack);
  }
}

} // namespace

ProductAllowance::~ProductAllowance() {
  ProductAllowance* self = this;
  newest.compare_exchange_strong(self, nullptr);
}

void ProductAllowance::set(double multiple) {
  static const torch::Library* const kLibrary = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
    for (const char* name : kProducts) {
      library->impl(name, torch::CppFunction::makeFromBoxedFunction<&intercept>());
    }
    return library;
  }();
  static_cast<void>(kLibrary);
  multiple_ = multiple;
  newest = this;
}

std::unique_ptr<KeptProducts> KeptProducts::for_call(const std::vector<at::Tensor>& inputs) {
  ProductAllowance* const allowance = newest;
  if (allowance == nullptr) {
    return nullptr;
  }
  std::int64_t bytes = 0;
  for (const at::Tensor& input : inputs) {
    bytes += input.numel() * input.element_size();
  }
  allowance->inputs_ += bytes;
  return std::make_unique<KeptProducts>(*allowance,
                                        static_cast<std::int64_t>(allowance->multiple_ * static_cast<double>(bytes)));
}

KeptProducts::KeptProducts(ProductAllowance& allowance, std::int64_t room)
    : allowance_(&allowance), room_(room), repeats_before_(operators_repeated()) {}

KeptProducts::Run::Run(KeptProducts* products) : outer_(std::exchange(running(), products)) {}

KeptProducts::Run::~Run() {
  running() = outer_;
}

void KeptProducts::call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const Run not_the_functions(nullptr); // A kernel's own products are missing from a run that leaves the kernel out.
  // An operator that ran out of memory has started again, so the places from here on are not those of the other run.
  if (operators_repeated() != repeats_before_) {
    if (allowance_ != nullptr) {
      products_.clear();
    }
    redispatch(op, keys, &stack);
    return;
  }
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  Product product{.place = next_place_++,
                  .op = &op.schema(),
                  .sizes = sizes_of(arguments),
                  .depth = depth_of(op.schema(), arguments)};
  if (allowance_ == nullptr) {
    const auto kept = std::ranges::find(products_, product.place, &Product::place);
    if (kept == products_.end()) {
      redispatch(op, keys, &stack);
      return;
    }
    TORCH_CHECK(kept->op == product.op && kept->sizes == product.sizes, "dt::recompute: the function called ",
                op.schema().name(), " in its second run where the first had another product. Make both runs alike.");
    torch::jit::drop(stack, arguments.size());
    stack.insert(stack.end(), kept->results.begin(), kept->results.end());
    for (const std::size_t slot : kept->slots) {
      kept->results[slot] = {};
    }
    return;
  }

  redispatch(op, keys, &stack);
  const auto results = torch::jit::last(stack, op.schema().returns().size());
  const at::Tensor& main = results[0].toTensor();
  if (product.depth < kLeastDepth || main.layout() != at::kStrided || main.is_nested()) {
    return;
  }
  product.bytes = static_cast<std::int64_t>(main.nbytes());
  allowance_->products_ += product.bytes;
  if (!make_room(product)) {
    return;
  }
  // It takes a copy, since the function may write to the result in ways that no version counter sees.
  product.results = results.vec();
  for (std::size_t slot = 0; slot < results.size(); ++slot) {
    if (results[slot].isTensor() && results[slot].toTensor().defined()) {
      product.slots.push_back(slot);
      product.results[slot] = slot == 0 ? at::empty_strided(main.sizes(), main.strides(), main.options()).copy_(main)
                                        : results[slot].toTensor().variable_data();
    }
  }
  room_ -= product.bytes;
  products_.push_back(std::move(product));
}

bool KeptProducts::make_room(const Product& product) {
  products_.sort([](const Product& one, const Product& other) { return one.depth < other.depth; });
  std::int64_t room = room_;
  std::int64_t lost = 0;
  auto first_staying = products_.begin();
  for (; room < product.bytes && first_staying != products_.end(); ++first_staying) {
    room += first_staying->bytes;
    lost += first_staying->bytes * first_staying->depth;
  }
  if (room < product.bytes || lost >= product.bytes * product.depth) {
    return false;
  }
  products_.erase(products_.begin(), first_staying);
  room_ = room;
  return true;
}

std::vector<at::Tensor> KeptProducts::take() {
  allowance_ = nullptr;
  std::vector<at::Tensor> tensors;
  for (Product& product : products_) {
    for (const std::size_t slot : product.slots) {
      tensors.push_back(std::exchange(product.results[slot], {}).toTensor());
    }
  }
  return tensors;
}

void KeptProducts::give_back(std::vector<at::Tensor> tensors) {
  next_place_ = 0;
  repeats_before_ = operators_repeated();
  auto next = tensors.begin();
  for (Product& product : products_) {
    for (const std::size_t slot : product.slots) {
      product.results[slot] = std::move(*next++);
    }
  }
}

} // namespace dt::runtime
