#include "examples/services/services.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/files.h"
#include "base/text.h"
#include "dt/rehearsal.h"
#include "examples/services/helper.h"
#include "examples/services/tensorboard.h"
#include "examples/services/upload.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// The project's name is the user's text, and stays one folder.
std::string folder_name(std::string project) {
  std::ranges::replace(project, '/', '_');
  return project.find_first_not_of('.') == std::string::npos ? "run" : project;
}

std::vector<ValidationPicture> pictures_in(const fs::path& folder, const std::vector<std::string>& prompts) {
  std::map<std::pair<std::size_t, std::string>, ValidationPicture> sorted;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    std::size_t prompt = 0;
    if (name.ends_with(".png") && std::from_chars(name.data(), name.data() + name.size(), prompt).ec == std::errc()) {
      sorted[{prompt, name}] = {entry.path(), prompts.empty() ? "" : prompts[std::min(prompt, prompts.size() - 1)]};
    }
  }
  std::vector<ValidationPicture> pictures;
  for (const auto& entry : sorted) {
    pictures.push_back(entry.second);
  }
  return pictures;
}

} // namespace

class Services::State {
 public:
  State(ServiceOptions options, const fs::path& output_dir, std::int64_t steps_done, Say say)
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

  void log(std::int64_t step, const std::map<std::string, double>& scalars) {
    if (events_) {
      guard(kTensorBoard, events_, [&] { events_->add_scalars(step, scalars); });
    }
    if (wandb_) {
      // As text, since JSON has no number for a loss that is not finite.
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

  void log_pictures(std::int64_t step, const fs::path& folder) {
    pictures_ = pictures_in(folder, options_.card.validation_prompts);
    if (events_) {
      guard(kTensorBoard, events_, [&] {
        for (const ValidationPicture& picture : pictures_) {
          events_->add_png(step, "validation/" + picture.file.stem().string(), read_file(picture.file));
        }
      });
    }
    if (wandb_) {
      json list = json::array();
      for (const ValidationPicture& picture : pictures_) {
        list.push_back(json::array({fs::absolute(picture.file).string(), picture.prompt}));
      }
      tell_wandb({{"step", step}, {"pictures", list}});
    }
  }

  void close_wandb(Seconds limit) {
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

  bool finish(const std::vector<std::string>& result) {
    events_.reset();
    close_wandb(service_timeout());
    bool uploaded = !options_.push_to_hub;
    if (upload_) {
      guard("The upload", upload_, [&] { uploaded = upload_->finish(result, pictures_); });
      upload_.reset();
    }
    return uploaded;
  }

 private:
  static constexpr const char* kTensorBoard = "TensorBoard's log";
  static constexpr const char* kWandb = "wandb";

  template <typename Service, typename Body>
  void guard(const char* name, std::optional<Service>& service, const Body& body) {
    try {
      body();
    } catch (const std::exception& error) {
      service.reset();
      say_(fmt::format(
          "note: {} is given up: {}. The run does not depend on it; metrics.jsonl and validation/ hold all.", name,
          error.what()));
    }
  }

  void start_events(const fs::path& folder, std::int64_t steps_done) {
    const std::int64_t first_step = steps_done == 0 ? 0 : steps_done + 1;
    events_.emplace(folder, first_step);
    std::string table = "| Flag | Value |\n| --- | --- |\n";
    for (const auto& [name, value] : options_.settings) {
      table += fmt::format("| {} | {} |\n", as_markdown(name), as_markdown(value));
    }
    events_->add_text(first_step, "settings", table);
  }

  void start_wandb(const fs::path& logs, bool resumed) {
    // Half the time is for going online, so that the client has time left to turn to logging offline.
    wandb_.emplace("wandb", json{{"command", "track"},
                                 {"project", options_.project},
                                 {"folder", fs::absolute(logs).string()},
                                 {"resumed", resumed},
                                 {"patience", service_timeout().count() / 2},
                                 {"settings", std::map(options_.settings.begin(), options_.settings.end())}});
    silent_since_ = Clock::now();
  }

  void tell_wandb(const json& entry) {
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

  void show(const json& reply) {
    silent_since_.reset();
    say_(printable(reply.value("note", "")));
  }

  ServiceOptions options_;
  Say say_;
  std::optional<EventFile> events_;
  std::optional<Helper> wandb_;
  /// Until wandb has first answered.
  std::optional<Clock::time_point> silent_since_;
  std::optional<Upload> upload_;
  std::vector<ValidationPicture> pictures_;
};

Services::Services(const ServiceOptions& options, const fs::path& output_dir, std::int64_t steps_done, Say say)
    : state_(std::make_unique<State>(rehearsing() || dry_run() ? ServiceOptions() : options, output_dir, steps_done,
                                     std::move(say))) {}

Services::~Services() {
  // Short, since a run that has failed or was told to stop must end promptly.
  state_->close_wandb(Seconds(4));
}

void Services::log(std::int64_t step, const std::map<std::string, double>& scalars) {
  state_->log(step, scalars);
}

void Services::log_pictures(std::int64_t step, const fs::path& folder) {
  state_->log_pictures(step, folder);
}

bool Services::finish(const std::vector<std::string>& result) {
  return state_->finish(result);
}

} // namespace dt::examples
