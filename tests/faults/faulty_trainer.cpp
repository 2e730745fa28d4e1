// faulty_trainer [FAULT RANK] trains a small model for four steps. Before the third, that rank does what FAULT names.

#include <dt/engine.h>
#include <dt/errors.h>
#include <dt/run.h>
#include <fmt/format.h>
#include <sys/resource.h>
#include <torch/nn/modules/linear.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <map>
#include <string>
#include <thread>

#include "comm/world.h"

namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kWidth = 32;

void say(const std::string& text) {
  std::puts(text.c_str());
  std::fflush(stdout);
}

struct Net : torch::nn::Module {
  Net() {
    for (int index = 0; index < 4; ++index) {
      layers.emplace_back(register_module(std::to_string(index), torch::nn::Linear(kWidth, kWidth)));
    }
  }

  at::Tensor loss(double input) {
    at::Tensor x = at::linspace(-1, input, kWidth, at::TensorOptions(layers[0]->weight.device()));
    for (torch::nn::Linear& layer : layers) {
      x = x + layer(x).tanh();
    }
    return x.square().mean();
  }

  std::vector<torch::nn::Linear> layers;
};

/// For half as long again as the stall timeout.
void keep_the_others_waiting(const dt::Engine& engine, const std::function<void()>& work) {
  for (int round = 0; round < 15 * engine.config().stall_timeout; ++round) {
    work();
    std::this_thread::sleep_for(100ms);
  }
}

std::atomic<int> last_signal = 0;

/// Stops as a trainer does, with a save that outlasts the time which mpirun would leave.
void await_signals(dt::Engine& engine, std::chrono::seconds saving) {
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1}) {
    std::signal(signal, [](int number) { last_signal = number; });
  }
  say("listening");
  for (;; std::this_thread::sleep_for(50ms)) {
    const int signal = last_signal.exchange(0);
    if (signal == SIGUSR1) {
      say("heard SIGUSR1");
    } else if (signal != 0) {
      say("saving");
      std::this_thread::sleep_for(saving);
      engine.barrier();
      throw dt::Interrupted(signal, "saved and stopped");
    }
  }
}

struct Fault {
  std::function<void(dt::Engine&, Net&)> act;
  bool on_all_ranks = false;
};

const std::map<std::string, Fault> kFaults{
    {"throw", {[](auto&, auto&) { throw std::runtime_error("the sample is bad"); }}},
    {"kill", {[](auto&, auto&) { std::raise(SIGKILL); }}},
    {"crash", {[](auto&, auto&) {
       const rlimit no_core{};
       ::setrlimit(RLIMIT_CORE, &no_core);
       std::raise(SIGSEGV);
     }}},
    {"exit", {[](auto&, auto&) { std::exit(0); }}},
    {"run_out", {[](auto&, auto&) { // As the kernel would, in the file that the test has put in /proc/vmstat's place.
       std::ofstream(std::getenv("VMSTAT")) << "oom_kill 1\n";
       std::raise(SIGKILL);
     }}},
    {"stop", {[](auto&, auto&) { std::raise(SIGSTOP); }}},
    {"loop", {[](auto&, auto&) {
       for (;; std::this_thread::sleep_for(10ms)) {
         std::ignore = at::ones({8}).sum();
       }
     }}},
    {"cross",
     {[](dt::Engine& engine, auto&) {
        dt::comm::World first;
        dt::comm::World second;
        if (engine.rank() == 0) {
          first.barrier();
        } else {
          std::ignore = second.all_gather_text("");
        }
      },
      true}},
    {"work_alone", {[](dt::Engine& engine, Net& net) {
       say("alone");
       const c10::NoGradGuard no_grad;
       keep_the_others_waiting(engine, [&] { net.loss(1); });
       keep_the_others_waiting(engine, [&] { std::ignore = engine.weights(net).at("0.bias").read(); });
       keep_the_others_waiting(engine, dt::report_progress);
     }}},
    {"train_on",
     {[](dt::Engine& engine, auto&) {
        for (say("training");; std::this_thread::sleep_for(100ms)) {
          engine.barrier();
        }
      },
      true}},
    {"save_slowly", {[](dt::Engine& engine, auto&) { await_signals(engine, 3s); }, true}},
    {"save_for_ever", {[](dt::Engine& engine, auto&) { await_signals(engine, 1h); }, true}},
};

void train(const Fault* fault, int faulty_rank) {
  dt::Engine engine;
  say(fmt::format("rank {} is local rank {} at stage {}", engine.rank(), engine.local_rank(),
                  engine.config().zero_stage.value_or(-1)));
  at::manual_seed(0);
  Net net;
  dt::Optimizer optimizer = engine.prepare(net, {.lr = 0.01});
  for (int step = 1; step <= 4; ++step) {
    if (step == 3 && fault != nullptr && (fault->on_all_ranks || engine.rank() == faulty_rank)) {
      fault->act(engine, net);
    }
    const at::Tensor loss = net.loss(step + engine.rank());
    engine.backward(loss);
    optimizer.step();
    const double mean = engine.all_reduce({loss.item<double>()}, dt::Reduction::Mean).front();
    if (engine.rank() == 0) {
      say(fmt::format("loss {:a}", mean));
    }
  }
}

} // namespace

int main(int argc, char** argv) {
  return dt::run([&] { train(argc > 1 ? &kFaults.at(argv[1]) : nullptr, argc > 2 ? std::stoi(argv[2]) : 0); });
}
