// A language model that learns the letters of a text.   usage: dt_launch [flags] ./letters TEXT_FILE

#include <dt/engine.h>
#include <dt/errors.h>
#include <dt/run.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include <fstream>
#include <iostream>
#include <iterator>

namespace {

namespace nn = torch::nn;

constexpr int64_t kContext = 32;
constexpr int64_t kWidth = 64;
constexpr int64_t kBytes = 256;

/// This is a causal transformer of one block. It knows nothing of dt.
struct Letters : nn::Module {
  nn::Embedding letter = register_module("letter", nn::Embedding(kBytes, kWidth));
  nn::Embedding place = register_module("place", nn::Embedding(kContext, kWidth));
  nn::Linear attend = register_module("attend", nn::Linear(kWidth, 3 * kWidth));
  nn::Linear up = register_module("up", nn::Linear(kWidth, 4 * kWidth));
  nn::Linear down = register_module("down", nn::Linear(4 * kWidth, kWidth));
  nn::Linear head = register_module("head", nn::Linear(kWidth, kBytes));

  at::Tensor forward(const at::Tensor& text) {
    at::Tensor x = letter(text) + place->weight;
    const auto qkv = attend(at::layer_norm(x, kWidth)).chunk(3, -1);
    x = x + at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, /*is_causal=*/true);
    x = x + down(at::gelu(up(at::layer_norm(x, kWidth))));
    return head(at::layer_norm(x, kWidth));
  }
};

} // namespace

int main(int argc, char** argv) {
  return dt::run([&] {
    std::ifstream file(argc == 2 ? argv[1] : "");
    const std::vector<uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
    if (bytes.size() <= kContext) {
      throw dt::InputError("name a text file of more than 32 letters.");
    }
    const at::Tensor passages = at::tensor(bytes).unfold(0, kContext + 1, 1);

    Letters model;
    dt::Engine engine;
    dt::Optimizer optimizer = engine.prepare(model, dt::AdamW{.lr = 5e-3});
    optimizer.set_max_grad_norm(1.0);

    at::manual_seed(engine.rank()); // Each rank reads other passages.
    for (int batch = 0; batch < 200; ++batch) {
      const at::Tensor text = passages.index({at::randint(passages.size(0), {16})}).to(engine.device(), at::kLong);
      const at::Tensor logits = model.forward(text.slice(1, 0, -1)).to(at::kFloat);
      const at::Tensor loss = at::cross_entropy_loss(logits.flatten(0, 1), text.slice(1, 1).flatten());
      engine.backward(loss);
      if (optimizer.step() && engine.rank() == 0) {
        std::cout << "loss " << loss.item<double>() << '\n';
      }
    }
    if (engine.rank() == 0) {
      engine.weights(model).save("letters.safetensors");
    }
  });
}
