#include "examples/train_dreambooth/train_dreambooth.h"

#include "base/files.h"
#include "examples/diffusion/trainer.h"
#include "examples/train_dreambooth/task.h"

namespace dt::examples {
namespace {

class DreamBoothTrainer final : public Trainer {
 public:
  [[nodiscard]] Script script_for(FamilyKind family, const Flags& flags) const override {
    if (!flags.given("rank")) {
      return Script::DreamBooth;
    }
    if (family == FamilyKind::Flux) {
      return Script::DreamBoothLoraFlux;
    }
    return family == FamilyKind::Sdxl ? Script::DreamBoothLoraSdxl : Script::DreamBoothLora;
  }

  [[nodiscard]] ModelRequest model_request(Flags& flags) const override {
    ModelRequest request = read_model_request(flags);
    // Where the fast-DreamBooth notebook leaves the result of its first phase.
    const auto trained = flags.path("output_dir") / "text_encoder_trained";
    if (flags.given("train_only_unet") && is_folder(trained)) {
      request.replaced["text_encoder"] = trained;
      flags.note("the text encoder is " + trained.string() + ".");
    }
    return request;
  }

  void read(Flags& flags, DiffusionOptions& shared) override { options_ = read_dreambooth_options(flags, shared); }

  [[nodiscard]] std::unique_ptr<Task> make_task(const ModelSource& source, const DiffusionOptions& shared,
                                                Engine& engine, Console& console) const override {
    return make_dreambooth_task(source, shared, options_, engine, console);
  }

 private:
  DreamBoothOptions options_;
};

void run(Invocation invocation) {
  DreamBoothTrainer trainer;
  run_trainer(trainer, std::move(invocation));
}

} // namespace

Program train_dreambooth_program() {
  return make_program(
      "train_dreambooth", "Teaches FLUX, SD 1, SD 2 or SDXL a subject: the whole model, or with --rank a LoRA.",
      {Script::DreamBooth, Script::DreamBoothLora, Script::DreamBoothLoraSdxl, Script::DreamBoothLoraFlux},
      describe_dreambooth_flags, run);
}

} // namespace dt::examples
