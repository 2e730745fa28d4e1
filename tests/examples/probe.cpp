// Runs parts of the trainers for the Python tests: one JSON request a line in, one reply a line out.

#include <boost/program_options/parsers.hpp>
#include <nlohmann/json.hpp>

#include "examples/diffusion/scripts.h"
#include "examples/support/flags.h"
#include "examples/train_controlnet/options.h"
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

json rates(const json& request) {
  const po::options_description description = describe_controlnet_flags();
  po::variables_map values;
  po::store(po::command_line_parser(request.at("flags").get<std::vector<std::string>>()).options(description).run(),
            values);
  Flags flags(values);
  take_defaults(Script::ControlNetFlux, flags);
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
  dt::testing::serve({{"order", dt::examples::order}, {"rates", dt::examples::rates}});
}
