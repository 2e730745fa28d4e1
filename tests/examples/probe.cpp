// Runs parts of the trainers for the Python tests: one JSON request a line in, one reply a line out.

#include <boost/program_options/parsers.hpp>
#include <nlohmann/json.hpp>

#include "examples/diffusion/scripts.h"
#include "examples/support/flags.h"
#include "examples/train_controlnet/options.h"
#include "examples/train_dreambooth/options.h"
#include "examples/training/kohya_flags.h"
#include "examples/training/loss_plot.h"
#include "examples/training/sample_order.h"
#include "tests/support/probe.h"

namespace dt::examples {
namespace {

namespace po = boost::program_options;
using nlohmann::json;

json order(const json& request) {
  const std::int64_t batch = request.at("batch");
  SampleOrder samples(request.at("classes").get<std::vector<std::size_t>>(), batch, request.at("seed"));
  json steps = json::array();
  for (std::int64_t step = 0; step < request.at("epochs").get<std::int64_t>() * samples.steps_per_epoch(); ++step) {
    steps.push_back(json::array());
    for (std::int64_t place = 0; place < batch; ++place) {
      steps.back().push_back(samples.at(step, place).sample);
    }
  }
  return steps;
}

bool is_dreambooth(const json& request) {
  return request.value("trainer", std::string()) == "train_dreambooth";
}

Flags flags_of(const json& request) {
  const po::options_description description =
      is_dreambooth(request) ? describe_dreambooth_flags() : describe_controlnet_flags();
  po::variables_map values;
  po::store(po::command_line_parser(request.at("flags").get<std::vector<std::string>>()).options(description).run(),
            values);
  Flags flags(values);
  answer_kohya_flags(is_dreambooth(request) ? ForeignFlags::DreamBooth : ForeignFlags::Shared, flags);
  take_defaults(is_dreambooth(request) ? Script::DreamBooth : Script::ControlNetFlux, flags);
  flags.set_default("seed", std::int64_t{0});
  return flags;
}

json settings(const json& request) {
  const Flags flags = flags_of(request);
  const auto all = flags.settings();
  return {{"values", std::map(all.begin(), all.end())}, {"notes", flags.notes()}, {"side", read_resolution(flags)}};
}

/// Reads the data that a trainer's flags name. Each sample of an epoch is given as its images and then its captions.
json samples(const json& request) {
  Flags flags = flags_of(request);
  DiffusionOptions options = read_diffusion_options(flags);
  if (is_dreambooth(request)) {
    std::ignore = read_dreambooth_options(flags, options);
  } else {
    std::ignore = read_controlnet_options(flags, options);
  }
  Problems problems;
  Notes notes;
  const Samples found = read_samples(options.samples, options.captions, problems, notes);
  json rows = json::array();
  for (const std::size_t place : found.epoch) {
    json& row = rows.emplace_back(json::array());
    for (const ImageRef& image : found.trained[place].images) {
      row.push_back(image.name());
    }
    row.push_back(found.trained[place].captions);
  }
  return {{"rows", rows},
          {"problems", problems},
          {"notes", std::map(notes.remarks().begin(), notes.remarks().end())},
          {"description", found.description}};
}

/// Gives what each of many draws makes of one caption.
json captions(const json& request) {
  Flags flags = flags_of(request);
  const CaptionOptions options = read_caption_options(flags);
  const std::string caption = request.at("caption");
  json texts = json::array();
  for (std::uint64_t seed = 0; seed < request.at("draws").get<std::uint64_t>(); ++seed) {
    texts.push_back(vary_caption(caption, options, seed));
  }
  return {{"varies", caption_varies(caption, options)}, {"texts", texts}};
}

json plot(const json& request) {
  return plot_losses(read_loss_curves(request.at("metrics").get<std::string>()));
}

json rates(const json& request) {
  Flags flags = flags_of(request);
  const TrainingOptions options = read_training_options(flags);
  const std::int64_t steps = options.steps.value_or(0);
  json result = json::array();
  for (std::int64_t done = 0; done < steps; ++done) {
    result.push_back(options.schedule.rate(options.optimizer.lr, done, steps));
  }
  return result;
}

} // namespace
} // namespace dt::examples

int main() {
  using namespace dt::examples;
  dt::testing::serve({{"order", order},
                      {"rates", rates},
                      {"settings", settings},
                      {"samples", samples},
                      {"captions", captions},
                      {"plot", plot}});
}
