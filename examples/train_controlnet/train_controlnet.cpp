#include "examples/train_controlnet/train_controlnet.h"

#include "examples/diffusion/trainer.h"
#include "examples/train_controlnet/demo/demo.h"
#include "examples/train_controlnet/task.h"

namespace dt::examples {
namespace {

class ControlNetTrainer final : public Trainer {
 public:
  [[nodiscard]] Script script_for(FamilyKind family, const Flags& /*flags*/) const override {
    if (family == FamilyKind::Flux) {
      return Script::ControlNetFlux;
    }
    return family == FamilyKind::Sdxl ? Script::ControlNetSdxl : Script::ControlNet;
  }

  void read(Flags& flags, DiffusionOptions& shared) override {
    options_ = read_controlnet_options(flags, shared);
    shared.training.validate_untrained = is_demo(flags);
  }

  [[nodiscard]] std::unique_ptr<Task> make_task(const ModelSource& source, const DiffusionOptions& shared,
                                                Engine& engine, Console& console) const override {
    return make_controlnet_task(source, shared, options_, engine, console);
  }

  [[nodiscard]] static bool is_demo(const Flags& flags) { return !flags.given("pretrained_model_name_or_path"); }

 private:
  ControlNetOptions options_;
};

void run(Invocation invocation) {
  if (ControlNetTrainer::is_demo(invocation.flags)) {
    invocation.config = demo::configure(invocation.config);
    invocation.script = Script::ControlNetFlux;
    invocation.prepare = [](Flags& flags, Engine& engine, Console& console) {
      console.say(demo::kIntroduction);
      demo::prepare(flags, engine);
    };
    invocation.farewell = demo::kRealCommand;
  }
  ControlNetTrainer trainer;
  run_trainer(trainer, std::move(invocation));
}

} // namespace

Program train_controlnet_program() {
  return make_program("train_controlnet",
                      "Trains a ControlNet for FLUX, SD 1, SD 2 or SDXL. With no model named, it runs a small demo.",
                      {Script::ControlNetFlux, Script::ControlNet, Script::ControlNetSdxl}, describe_controlnet_flags,
                      run);
}

} // namespace dt::examples
