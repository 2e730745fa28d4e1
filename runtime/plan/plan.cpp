#include "dt/plan.h"

#include <fmt/format.h>
#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <limits>
#include <sstream>
#include <stdexcept>

#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "runtime/access.h"
#include "runtime/engine_impl.h"
#include "runtime/plan/child.h"
#include "runtime/plan/host_relief.h"
#include "runtime/plan/product_search.h"
#include "runtime/plan/report.h"

namespace dt {
namespace runtime {
namespace {

/// Between the parts of what the rehearsal is told, and of what it answers.
constexpr char kSeparator = '\f';

std::int64_t free_space(const std::string& folder) {
  std::error_code error;
  std::filesystem::path path = std::filesystem::absolute(folder, error);
  while (!std::filesystem::exists(path, error) && path.has_relative_path()) {
    path = path.parent_path();
  }
  const auto available = std::filesystem::space(path, error).available;
  return folder.empty() || error ? std::numeric_limits<std::int64_t>::max() : static_cast<std::int64_t>(available);
}

void check_request(const PlanRequest& request, EngineImpl& impl) {
  if (!impl.models().empty()) {
    throw InputError("dt::plan comes before the engine is given any model.");
  }
  if (!request.start || !request.loss || request.batch_size < 1) {
    throw InputError("dt::plan needs a request with `start`, `loss` and a `batch_size` from 1 up.");
  }
  if (std::ranges::any_of(request.tradeoffs, [](const Tradeoff& tradeoff) { return tradeoff.values.empty(); })) {
    throw InputError("dt::plan needs a value for every tradeoff.");
  }
  const std::int64_t batch = request.batch_size * impl.asked().gradient_accumulation_steps;
  if (request.micro_batch && (*request.micro_batch < 1 || batch % *request.micro_batch != 0)) {
    throw InputError(fmt::format("a micro-batch of {} does not divide the {} samples that a rank takes in a step.",
                                 *request.micro_batch, batch));
  }
  if (impl.asked().update_in_backward && request.micro_batch.value_or(batch) != batch) {
    throw InputError(
        "--update_in_backward keeps no gradients, so it cannot add up micro-batches. Leave it out, or lower the batch "
        "size instead.");
  }
}

/// The question with those choices fixed that follow from how its update is to run.
Question narrowed(Question question) {
  Config& asked = question.asked;
  if (asked.update_in_backward) {
    question.request.micro_batch = question.request.batch_size;
  }
  if (asked.device_update_share > 0) {
    asked.offload_optimizer_device = Offload::Cpu;
    asked.nvme_path.clear();
  }
  return question;
}

/// The question with those choices of an earlier plan fixed that bear on rounding, where the user left them open.
std::optional<Question> continuing(Question question) {
  const auto earlier = from_json(question.request.earlier_plan, question.asked);
  if (!earlier || earlier->ranks != question.hardware.ranks) {
    return std::nullopt;
  }
  const Config& config = earlier->setup.config;
  const Choices& choices = earlier->setup.choices;
  Config& asked = question.asked;
  if (choices.micro_batch * config.gradient_accumulation_steps !=
      question.request.batch_size * asked.gradient_accumulation_steps) {
    return std::nullopt;
  }
  question.request.micro_batch = question.request.micro_batch.value_or(choices.micro_batch);
  asked.zero_stage = asked.zero_stage ? asked.zero_stage : config.zero_stage;
  const bool possible = config.offload_optimizer_device == Offload::None
                            ? asked.offload_param_device != Offload::Nvme
                            : config.offload_optimizer_device == Offload::Cpu || !asked.nvme_path.empty();
  if (asked.offload_optimizer_device == Offload::Auto && possible) {
    asked.offload_optimizer_device = config.offload_optimizer_device;
    asked.optimizer_host_memory =
        asked.optimizer_host_memory ? asked.optimizer_host_memory : config.optimizer_host_memory;
  }
  if (!asked.device_update_share && !question.hardware.on_cpu() && asked.offload_optimizer_device == Offload::Cpu &&
      asked.offload_param_device != Offload::Nvme) {
    asked.device_update_share = config.device_update_share.value_or(0);
  }
  for (Tradeoff& tradeoff : question.request.tradeoffs) {
    if (tradeoff.changes_result && choices.tradeoffs.contains(tradeoff.name)) {
      tradeoff.values = {choices.tradeoffs.at(tradeoff.name)};
    }
  }
  return narrowed(std::move(question));
}

[[noreturn]] void answer_the_parent(Engine& engine, Question question) {
  const std::string told = std::getenv(kRehearsalVariable); // This process has opened no checkpoint.
  question.request.earlier_plan = told.substr(told.find(kSeparator) + 1);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  Access::impl(engine).reset();
  const Stage stage = [&](const std::vector<Trial>& trials) { return rehearse(engine, question.request, trials); };
  const auto continued = continuing(question);
  const auto answer = [&](const Question& asked) {
    return keep_products(asked, relieve_host(asked, search(asked, stage), stage), stage);
  };
  Verdict verdict = answer(continued.value_or(question));
  std::string note;
  if (continued && !verdict.fits) {
    verdict = answer(question);
    note = "The earlier run's layout no longer fits, so this one will round differently.\n";
  }
  if (dry_run() && verdict.fits && !question.asked.trace.empty()) {
    Trial traced{verdict.setup, {.steps = Script::Steps::Traced, .finish = false}};
    traced.setup.config.trace = question.asked.trace;
    if (const std::string failure = stage({traced}).front().failure; !failure.empty()) {
      throw std::runtime_error(failure);
    }
  }
  Config& config = verdict.setup.config;
  config.frozen_host_memory = std::min(config.frozen_host_memory.value_or(0), question.hardware.host_bytes);
  Child::reply(to_json(question, verdict) + kSeparator + note + summarize(question, verdict));
}

/// A process's last words, without the C++ stack that LibTorch puts in its errors and the runtime prints on abort.
std::string without_stack(const std::string& words) {
  constexpr auto kNoise = std::to_array<std::string_view>(
      {"frame #", "Exception raised from ", "C++ CapturedTraceback", "#", "<omitting ", "terminate called "});
  std::string kept;
  std::istringstream lines(words);
  for (std::string line; std::getline(lines, line);) {
    for (const std::string_view prefix : {"error: ", "  what():  "}) {
      line.erase(0, line.starts_with(prefix) ? prefix.size() : 0);
    }
    if (!line.empty() &&
        std::ranges::none_of(kNoise, [&](std::string_view start) { return line.starts_with(start); })) {
      kept += (kept.empty() ? "" : "\n") + line;
    }
  }
  return kept;
}

/// A fault of the rehearsal is no reason to refuse a run.
std::string ask_the_child(const Question& question) {
  try {
    return Child::restart(kRehearsalVariable, question.hardware.text() + kSeparator + question.request.earlier_plan)
        .answer();
  } catch (const std::runtime_error& error) {
    return to_json(question, {.setup = leanest_setup(question)}) + kSeparator +
           fmt::format(
               "This run could not be rehearsed, so dt cannot say whether it fits: {}\n"
               "It is set up to need the least device memory.",
               without_stack(error.what()));
  }
}

} // namespace
} // namespace runtime

Plan plan(Engine& engine, const PlanRequest& request) {
  std::shared_ptr<runtime::EngineImpl>& impl = runtime::Access::impl(engine);
  runtime::check_request(request, *impl);
  // A plan names the least budget that would do, so its bucket size must not follow the budget.
  Config asked = impl->asked();
  Config on_this_device = asked;
  on_this_device.device = impl->config().device;
  asked.bucket_size = partition::resolve_placement(on_this_device).bucket_size;
  const runtime::Question question =
      runtime::narrowed({.hardware = rehearsing() ? runtime::HardwareBudget::of_rehearsal()
                                                  : runtime::HardwareBudget::measure(impl->rank(), impl->config()),
                         .asked = asked,
                         .request = request,
                         .free_disk = runtime::free_space(impl->asked().nvme_path)});
  if (rehearsing()) {
    runtime::answer_the_parent(engine, question);
  }

  std::string answer = engine.rank() == 0 ? runtime::ask_the_child(question) : "";
  const runtime::RankContext& rank = impl->rank();
  rank.sequencer.together("sharing the plan", [&] { answer = rank.world.all_gather_text(answer).front(); });
  const std::size_t cut = answer.find(runtime::kSeparator);
  Plan result{.summary = answer.substr(cut + 1), .json = answer.substr(0, cut)};
  const auto stored = runtime::from_json(result.json, question.asked);
  TORCH_INTERNAL_ASSERT(stored, "the rehearsal's plan cannot be read");
  result.fits = stored->fits;
  result.choices = stored->setup.choices;
  result.trained_elements = stored->trained_elements;
  if (result.fits == false) {
    return result;
  }

  Config config = stored->setup.config;
  // What is available changes from moment to moment.
  config.host_memory = impl->config().host_memory;
  config.device_memory = impl->config().device_memory;
  impl.reset();
  impl = std::make_shared<runtime::EngineImpl>(config);
  if (result.fits) {
    impl->cache_sizer().follow({stored->setup.caches.begin(), stored->setup.caches.end()});
    if (stored->setup.kept_products > 0) {
      impl->product_allowance().set(stored->setup.kept_products);
    }
  }
  return result;
}

void enter_phase(Engine& engine, const std::string& name, double times) {
  runtime::Access::impl(engine)->cache_sizer().enter(name, times);
}

bool make_room(Engine& engine) {
  runtime::EngineImpl& impl = *runtime::Access::impl(engine);
  return impl.cache_sizer().make_room() || impl.product_allowance().revoke();
}

} // namespace dt
