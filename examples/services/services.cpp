#include "examples/services/services.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>

#include "base/files.h"
#include "base/text.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr const char* kTensorBoard = "TensorBoard's log";
constexpr const char* kWandb = "wandb";

/// The project's name is the user's text, and stays one folder.
std::string folder_name(std::string project) {
  std::ranges::replace(project, '/', '_');
  return project.find_first_not_of('.') == std::string::npos ? "run" : project;
}

std::vector<ValidationImage> images_in(const fs::path& folder, const std::vector<std::string>& prompts) {
  std::map<std::pair<std::size_t, std::string>, ValidationImage> sorted;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    std::size_t prompt = 0;
    if (name.ends_with(".png") && std::from_chars(name.data(), name.data() + name.size(), prompt).ec == std::errc()) {
      sorted[{prompt, name}] = {entry.path(), prompts.empty() ? "" : prompts[std::min(prompt, prompts.size() - 1)]};
    }
  }
  std::vector<ValidationImage> images;
  for (const auto& entry : sorted) {
    images.push_back(entry.second);
  }
  return images;
}

} // namespace

Services::Services(ServiceOptions options, const fs::path& output_dir, std::int64_t steps_done, Say say)
    : options_(std::move(options)), say_(std::move(say)) {
  std::erase_if(options_.settings, [](const auto& setting) {
    return setting.first.ends_with("hub_token") || setting.first.ends_with("auth_token");
  });
  const fs::path logs = output_dir / options_.logging_dir;
  if (options_.tensorboard) {
    guard(kTensorBoard, events_, [&] { start_events(logs / folder_name(options_.project), steps_done); });
  }
  if (options_.wandb) {
    guard(kWandb, wandb_, [&] { start_wandb(logs, steps_done > 0); });
  }
  if (options_.push_to_hub) {
    upload_.emplace(options_, output_dir, say_);
  }
}

Services::~Services() {
  // The wait is short, since a run that has failed or was told to stop must end promptly.
  close_wandb(Seconds(4));
}

template <typename Service, typename Body>
void Services::guard(const char* name, std::optional<Service>& service, const Body& body) {
  try {
    body();
  } catch (const std::exception& error) {
    service.reset();
    say_(fmt::format("note: {} is given up: {}. The run does not depend on it; metrics.jsonl and validation/ hold all.",
                     name, error.what()));
  }
}

void Services::log(std::int64_t step, const std::map<std::string, double>& scalars) {
  if (events_) {
    guard(kTensorBoard, events_, [&] { events_->add_scalars(step, scalars); });
  }
  if (wandb_) {
    // The numbers go as text, since JSON has none for a loss that is not finite.
    json texts = json::object();
    for (const auto& [name, number] : scalars) {
      texts[name] = fmt::format("{}", number);
    }
    tell_wandb({{"step", step}, {"scalars", texts}});
  }
  if (upload_) {
    upload_->poll();
  }
}

void Services::log_images(std::int64_t step, const fs::path& folder) {
  images_ = images_in(folder, options_.card.validation_prompts);
  if (events_) {
    guard(kTensorBoard, events_, [&] {
      for (const ValidationImage& image : images_) {
        events_->add_png(step, "validation/" + image.file.stem().string(), read_file(image.file));
      }
    });
  }
  if (wandb_) {
    json list = json::array();
    for (const ValidationImage& image : images_) {
      list.push_back(json::array({fs::absolute(image.file).string(), image.prompt}));
    }
    tell_wandb({{"step", step}, {"images", list}});
  }
}

void Services::close_wandb(Seconds limit) {
  if (!wandb_) {
    return;
  }
  guard(kWandb, wandb_, [&] {
    wandb_->close_input();
    for (json reply = wandb_->wait(limit); !reply.contains("done"); reply = wandb_->wait(limit)) {
      show(reply);
    }
  });
  wandb_.reset();
}

bool Services::finish(const std::vector<std::string>& result) {
  events_.reset();
  close_wandb(service_timeout());
  bool uploaded = !options_.push_to_hub;
  if (upload_) {
    guard("The upload", upload_, [&] { uploaded = upload_->finish(result, images_, /*hindrance=*/""); });
    upload_.reset();
  }
  return uploaded;
}

void Services::skip_upload(const std::vector<std::string>& result) {
  if (upload_) {
    guard("The upload", upload_, [&] { static_cast<void>(upload_->finish(result, images_, "the run ends first")); });
    upload_.reset();
  }
}

void Services::start_events(const fs::path& folder, std::int64_t steps_done) {
  const std::int64_t first_step = steps_done == 0 ? 0 : steps_done + 1;
  events_.emplace(folder, first_step);
  std::string table = "| Flag | Value |\n| --- | --- |\n";
  for (const auto& [name, value] : options_.settings) {
    table += fmt::format("| {} | {} |\n", as_markdown(name), as_markdown(value));
  }
  events_->add_text(first_step, "settings", table);
}

void Services::start_wandb(const fs::path& logs, bool resumed) {
  // Half the time is for going online, so that the client has time left to turn to logging offline.
  wandb_.emplace("wandb", json{{"command", "track"},
                               {"project", options_.project},
                               {"folder", fs::absolute(logs).string()},
                               {"resumed", resumed},
                               {"patience", service_timeout().count() / 2},
                               {"settings", std::map(options_.settings.begin(), options_.settings.end())}});
  silent_since_ = Clock::now();
}

void Services::tell_wandb(const json& entry) {
  guard(kWandb, wandb_, [&] {
    for (json reply = wandb_->poll(); !reply.is_null(); reply = wandb_->poll()) {
      show(reply);
    }
    if (silent_since_ && Clock::now() - *silent_since_ > 2 * service_timeout()) {
      throw ServiceError("its client does not answer");
    }
    wandb_->send(entry);
  });
}

void Services::show(const json& reply) {
  silent_since_.reset();
  say_(printable(reply.value("note", "")));
}

} // namespace dt::examples
