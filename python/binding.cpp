// dt_runtime._C: the public API for Python. dt_runtime/_C.pyi documents it. Every call that may wait gives up the GIL.

#include <ATen/Context.h>
#include <dt/checkpoint.h>
#include <dt/empty.h>
#include <dt/engine.h>
#include <dt/errors.h>
#include <dt/resident.h>
#include <dt/run.h>
#include <pybind11/functional.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/nn/module.h>

#include <array>
#include <list>

#include "python/handle.h"

namespace dt::python {
namespace {

using namespace py::literals;

/// The spellings of an enumeration's values, in their order.
template <typename Enum, std::size_t N>
struct Spellings {
  std::array<const char*, N> names;

  [[nodiscard]] const char* of(Enum value) const { return names.at(static_cast<std::size_t>(value)); }
  [[nodiscard]] Enum parse(const std::string& name) const {
    const auto found = std::ranges::find(names, name);
    if (found == names.end()) {
      throw InputError(c10::str('"', name, "\" is none of ", c10::Join(", ", names), "."));
    }
    return static_cast<Enum>(found - names.begin());
  }
};

constexpr Spellings<DeviceKind, 4> kDevices{{"auto", "cuda", "cpu", "sim"}};
constexpr Spellings<Offload, 4> kOffloads{{"auto", "none", "cpu", "nvme"}};
constexpr Spellings<Precision, 3> kPrecisions{{"no", "fp16", "bf16"}};
constexpr Spellings<StateType, 4> kStates{{"fp32", "8bit", "8bit_sr", "fp32_sr"}};
constexpr Spellings<Reduction, 3> kReductions{{"sum", "mean", "max"}};

/// A C++ module over the tensors of a Python one, or of a mapping from names to parameters.
class Mirror : public torch::nn::Module {
 public:
  explicit Mirror(const py::object& module) {
    const bool is_module = py::hasattr(module, "named_parameters");
    for (const py::handle item :
         is_module ? module.attr("named_parameters")("remove_duplicate"_a = false) : module.attr("items")()) {
      const auto [name, tensor] = item.cast<std::pair<std::string, at::Tensor>>();
      owner_of(name).register_parameter(last_part(name), tensor, tensor.requires_grad());
    }
    for (const py::handle item : is_module ? module.attr("named_buffers")("remove_duplicate"_a = false) : py::tuple()) {
      const auto [name, tensor] = item.cast<std::pair<std::string, at::Tensor>>();
      owner_of(name).register_buffer(last_part(name), tensor);
    }
  }

 private:
  static std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

  torch::nn::Module& owner_of(const std::string& name) {
    torch::nn::Module* owner = this;
    for (std::size_t start = 0, dot = name.find('.'); dot != std::string::npos; dot = name.find('.', start)) {
      torch::nn::Module*& child = owners_[name.substr(0, dot)];
      if (child == nullptr) {
        child = owner->register_module(name.substr(start, dot - start), std::make_shared<torch::nn::Module>()).get();
      }
      owner = child;
      start = dot + 1;
    }
    return *owner;
  }

  std::map<std::string, torch::nn::Module*> owners_;
};

struct Model {
  py::object module;
  ModelOptions options;
};

/// A guard of LibTorch's kind as a context manager.
template <typename Guard, typename... Arguments>
struct Scope {
  std::tuple<Arguments...> arguments;
  std::unique_ptr<Guard> guard;

  static void bind(py::module_& module, const char* name) {
    py::class_<Scope>(module, name)
        .def(py::init([](Arguments... given) { return Scope{{std::move(given)...}}; }))
        .def(
            "__enter__",
            [](Scope& scope) {
              scope.guard =
                  std::apply([](const auto&... all) { return std::make_unique<Guard>(all...); }, scope.arguments);
            },
            WithoutGil())
        .def("__exit__", [](Scope& scope, const py::args&) { scope.guard.reset(); });
  }
};

Config with_settings(Config config, const py::kwargs& settings) {
  for (const auto& [name, value] : settings) {
    if (!value.is_none()) {
      config.set(name.cast<std::string>(), py::str(value).cast<std::string>());
    }
  }
  return config;
}

void bind_config(py::module_& module) {
  py::class_<Config> config(module, "Config");
  config.def(py::init([](const py::kwargs& settings) { return with_settings({}, settings); }))
      .def_static("from_environment",
                  [](const py::kwargs& settings) { return with_settings(Config::from_environment(), settings); })
      .def_readonly("zero_stage", &Config::zero_stage)
      .def_readonly("gradient_accumulation_steps", &Config::gradient_accumulation_steps)
      .def_readonly("device_memory", &Config::device_memory)
      .def_readonly("host_memory", &Config::host_memory)
      .def_readonly("weight_cache", &Config::weight_cache)
      .def_readonly("bucket_size", &Config::bucket_size)
      .def_readonly("trace", &Config::trace)
      .def_readonly("nvme_path", &Config::nvme_path)
      .def_readonly("frozen_host_memory", &Config::frozen_host_memory)
      .def_readonly("optimizer_host_memory", &Config::optimizer_host_memory)
      .def_readonly("device_update_share", &Config::device_update_share)
      .def_readonly("gradient_queue", &Config::gradient_queue)
      .def_readonly("update_in_backward", &Config::update_in_backward)
      .def_readonly("card", &Config::card)
      .def_readonly("stall_timeout", &Config::stall_timeout)
      .def_readonly("deterministic", &Config::deterministic)
      .def_property_readonly("device", [](const Config& self) { return kDevices.of(self.device); })
      .def_property_readonly("mixed_precision",
                             [](const Config& self) { return kPrecisions.of(self.mixed_precision); });
  for (const auto& [name, field] : {std::pair("offload_optimizer_device", &Config::offload_optimizer_device),
                                    std::pair("offload_param_device", &Config::offload_param_device),
                                    std::pair("offload_activation_device", &Config::offload_activation_device)}) {
    config.def_property_readonly(name, [member = field](const Config& self) { return kOffloads.of(self.*member); });
  }
}

void bind_weights(py::module_& module) {
  const SaveOptions defaults;
  py::class_<Weights>(module, "Weights")
      .def(py::init([](const std::map<std::string, at::Tensor>& tensors) {
             Weights weights;
             for (const auto& [name, tensor] : tensors) {
               weights.set(name, StoredTensor::of(tensor));
             }
             return weights;
           }),
           "tensors"_a)
      .def_static("open", &Weights::open, "path"_a, WithoutGil())
      .def(
          "save",
          [](const Weights& self, const std::filesystem::path& path, std::map<std::string, std::string> metadata,
             std::int64_t max_shard_size) { self.save(path, {std::move(metadata), max_shard_size}); },
          "path"_a, py::kw_only(), "metadata"_a = defaults.metadata, "max_shard_size"_a = defaults.max_shard_size,
          WithoutGil())
      .def_property_readonly("metadata", &Weights::metadata)
      .def("keys", &Weights::names)
      .def("_origin", [](const Weights& self, const std::string& name) { return py::bytes(self.at(name).origin); })
      .def("__contains__", &Weights::contains)
      .def(
          "__getitem__",
          [](const Weights& self, const std::string& name) {
            const at::Tensor values = self.at(name).read();
            return values.storage().resizable() ? values : values.clone(); // A mapped file cannot be written to.
          },
          WithoutGil());
}

/// The options that one rule's settings convert to, as a class of their own.
template <typename Rule>
struct OptionsOf : OptimizerOptions {
  explicit OptionsOf(const Rule& settings) : OptimizerOptions(settings) {}
};

void bind_rules(py::module_& module) {
  module.attr("AdamW") = module.attr("OptimizerOptions");
  const Adafactor adafactor;
  py::class_<OptionsOf<Adafactor>, OptimizerOptions>(module, "Adafactor")
      .def(py::init([](double lr, double eps, double decay, const std::string& state) {
             return OptionsOf(Adafactor{lr, eps, decay, kStates.parse(state)});
           }),
           py::kw_only(), "lr"_a = adafactor.lr, "eps"_a = adafactor.eps, "weight_decay"_a = adafactor.weight_decay,
           "state"_a = kStates.of(adafactor.state));
  const Prodigy common;
  const ProdigyOptions own;
  py::class_<OptionsOf<Prodigy>, OptimizerOptions>(module, "Prodigy")
      .def(py::init([](double lr, double beta1, double beta2, double eps, double decay, std::optional<double> beta3,
                       bool decouple, bool corrects, bool safeguards, double d0, double d_coef) {
             return OptionsOf(
                 Prodigy{lr, beta1, beta2, eps, decay, {beta3, decouple, corrects, safeguards, d0, d_coef}});
           }),
           py::kw_only(), "lr"_a = common.lr, "beta1"_a = common.beta1, "beta2"_a = common.beta2, "eps"_a = common.eps,
           "weight_decay"_a = common.weight_decay, "beta3"_a = py::none(), "decouple"_a = own.decouple,
           "use_bias_correction"_a = own.use_bias_correction, "safeguard_warmup"_a = own.safeguard_warmup,
           "d0"_a = own.d0, "d_coef"_a = own.d_coef);
}

void bind_optimizer(py::module_& module) {
  const AdamW defaults;
  py::class_<AdamW>(module, "OptimizerOptions")
      .def(py::init([](double lr, double beta1, double beta2, double eps, double decay, const std::string& state,
                       std::string rule) {
             return AdamW{lr, beta1, beta2, eps, decay, kStates.parse(state), std::move(rule)};
           }),
           py::kw_only(), "lr"_a = defaults.lr, "beta1"_a = defaults.beta1, "beta2"_a = defaults.beta2,
           "eps"_a = defaults.eps, "weight_decay"_a = defaults.weight_decay, "state"_a = kStates.of(defaults.state),
           "rule"_a = defaults.rule)
      .def_readwrite("lr", &AdamW::lr)
      .def_readwrite("beta1", &AdamW::beta1)
      .def_readwrite("beta2", &AdamW::beta2)
      .def_readwrite("eps", &AdamW::eps)
      .def_readwrite("weight_decay", &AdamW::weight_decay)
      .def_readonly("rule", &AdamW::rule)
      .def_property_readonly("state", [](const AdamW& self) { return kStates.of(self.state); });
  bind_rules(module);
  py::class_<ParameterGroup>(module, "ParameterGroup")
      .def(py::init([](const py::iterable& parameters, const AdamW& options) {
             return ParameterGroup{py::list(parameters).cast<std::vector<at::Tensor>>(), options};
           }),
           "parameters"_a, "options"_a);
  py::class_<StepResult>(module, "StepResult")
      .def_readonly("grad_norm", &StepResult::grad_norm)
      .def_readonly("skipped", &StepResult::skipped);
  // A group's settings go by value, since a reference could outlive the engine.
  py::class_<Optimizer>(module, "Optimizer")
      .def("step", &Optimizer::step, WithoutGil())
      .def("step_now", &Optimizer::step_now, WithoutGil())
      .def("zero_grad", &Optimizer::zero_grad, WithoutGil())
      .def("set_max_grad_norm", &Optimizer::set_max_grad_norm, "max_norm"_a)
      .def_property_readonly("group_count", &Optimizer::group_count)
      .def("options", &Optimizer::options, "group"_a = 0, py::return_value_policy::copy)
      .def(
          "set_options",
          [](Optimizer& self, const AdamW& options, std::size_t group) { self.options(group) = options; }, "options"_a,
          "group"_a = 0);
}

/// A method of the engine, as one of its handle.
template <typename Result, typename... Arguments>
auto of_engine(Result (Engine::*method)(Arguments...)) {
  return [method](Handle& self, Arguments... arguments) { return (self.engine().*method)(arguments...); };
}
template <typename Result>
auto of_engine(Result (Engine::*method)() const) {
  return [method](Handle& self) { return (self.engine().*method)(); };
}

void bind_models(py::module_& module, py::class_<Handle>& engine) {
  using Type = std::optional<at::ScalarType>;
  py::class_<Model>(module, "TrainedModel")
      .def(py::init([](py::object model, std::optional<Weights> weights, Type dtype, bool store_as_fp8,
                       bool guard_addresses) {
             return Model{std::move(model), {std::move(weights), dtype, store_as_fp8, false, guard_addresses}};
           }),
           "module"_a, py::kw_only(), "weights"_a = py::none(), "dtype"_a = py::none(), "store_as_fp8"_a = false,
           "guard_addresses"_a = true);
  engine
      .def(
          "manage",
          [](Handle& self, const py::object& model, std::optional<Weights> weights, Type dtype, bool fp8, bool alone,
             bool guard_addresses) {
            Mirror mirror(model);
            const py::gil_scoped_release without_gil;
            self.engine().manage(mirror, {std::move(weights), dtype, fp8, alone, guard_addresses});
          },
          "module"_a, py::kw_only(), "weights"_a = py::none(), "dtype"_a = py::none(), "store_as_fp8"_a = false,
          "alone"_a = false, "guard_addresses"_a = true)
      .def(
          "prepare",
          [](Handle& self, const py::object& model, const AdamW& adamw, std::optional<Weights> weights, Type dtype,
             bool fp8) {
            Mirror mirror(model);
            const py::gil_scoped_release without_gil;
            return self.engine().prepare(mirror, adamw, {std::move(weights), dtype, fp8});
          },
          "module"_a, "adamw"_a, py::kw_only(), "weights"_a = py::none(), "dtype"_a = py::none(),
          "store_as_fp8"_a = false)
      .def(
          "prepare",
          [](Handle& self, const std::vector<Model>& models, const std::vector<ParameterGroup>& groups) {
            std::list<Mirror> mirrors;
            std::vector<TrainedModel> trained;
            trained.reserve(models.size());
            for (const Model& model : models) {
              trained.push_back({mirrors.emplace_back(model.module), model.options});
            }
            const py::gil_scoped_release without_gil;
            return self.engine().prepare(trained, groups);
          },
          "models"_a, "groups"_a)
      .def(
          "release",
          [](Handle& self, const py::object& model) {
            Mirror mirror(model);
            const py::gil_scoped_release without_gil;
            self.engine().release(mirror);
          },
          "module"_a)
      .def(
          "weights",
          [](Handle& self, const py::object& model, Type dtype) {
            return self.engine().weights(Mirror(model), dtype.value_or(at::kFloat));
          },
          "module"_a, "dtype"_a = py::none());
}

void bind_engine(py::module_& module) {
  py::class_<MemoryReport>(module, "MemoryReport")
      .def_readonly("device", &MemoryReport::device)
      .def_readonly("host", &MemoryReport::host)
      .def_readonly("disk", &MemoryReport::disk)
      .def_readonly("peak_device_bytes", &MemoryReport::peak_device_bytes);
  py::class_<Handle> engine(module, "Engine");
  engine
      .def(py::init([](const std::optional<Config>& config) {
             std::unique_ptr<Handle> handle;
             {
               const py::gil_scoped_release without_gil;
               handle = std::make_unique<Handle>(config ? *config : Config::from_environment());
             }
             if (handle->engine().device().is_privateuseone()) {
               py::module_::import("dt_runtime._simulated").attr("register")();
             }
             return handle;
           }),
           "config"_a = py::none())
      .def("close", &Handle::close)
      .def("__enter__", [](const py::object& self) { return self; })
      .def("__exit__", [](Handle& self, const py::object& kind,
                          const py::args&) { kind.is_none() ? self.close() : self.abandon(); })
      .def_property_readonly("rank", of_engine(&Engine::rank))
      .def_property_readonly("world_size", of_engine(&Engine::world_size))
      .def_property_readonly("local_rank", of_engine(&Engine::local_rank))
      .def_property_readonly("device", of_engine(&Engine::device))
      .def_property_readonly("dtype", of_engine(&Engine::dtype))
      .def_property_readonly("config", of_engine(&Engine::config))
      .def_property_readonly("loss_scale", of_engine(&Engine::loss_scale))
      .def("backward", of_engine(&Engine::backward), "loss"_a, WithoutGil())
      .def(
          "clip_grad_norm",
          [](Handle& self, const py::iterable& parameters, double max_norm) {
            const auto tensors = py::list(parameters).cast<std::vector<at::Tensor>>();
            const py::gil_scoped_release without_gil;
            return self.engine().clip_grad_norm(tensors, max_norm);
          },
          "parameters"_a, "max_norm"_a)
      .def(
          "all_reduce",
          [](Handle& self, std::vector<double> values, const std::string& reduction) {
            return self.engine().all_reduce(std::move(values), kReductions.parse(reduction));
          },
          "values"_a, "reduction"_a, WithoutGil())
      .def("all_gather", of_engine(&Engine::all_gather), "tensor"_a, WithoutGil())
      .def("barrier", of_engine(&Engine::barrier), WithoutGil())
      .def("trim", of_engine(&Engine::trim), WithoutGil())
      .def("memory", of_engine(&Engine::memory), WithoutGil());
  bind_models(module, engine);
}

py::dict as_bytes(const NamedBytes& values) {
  py::dict result;
  for (const auto& [name, value] : values) {
    result[py::str(name)] = py::bytes(value);
  }
  return result;
}

void bind_checkpoints(py::module_& module) {
  using Path = std::filesystem::path;
  py::class_<PendingCheckpoint>(module, "PendingCheckpoint", py::release_gil_before_calling_cpp_dtor())
      .def("ready", &PendingCheckpoint::ready)
      .def("wait", &PendingCheckpoint::wait, WithoutGil());
  module.def(
      "save_checkpoint",
      [](Handle& handle, const Path& folder, NamedBytes shared, NamedBytes own, std::vector<Path> replaces,
         bool joins) {
        return save_checkpoint(handle.engine(), folder,
                               {std::move(shared), std::move(own), std::move(replaces), joins});
      },
      "engine"_a, "folder"_a, py::kw_only(), "shared"_a = NamedBytes(), "own"_a = NamedBytes(),
      "replaces"_a = py::tuple(), "joins"_a = false, WithoutGil());
  py::class_<Checkpoint>(module, "Checkpoint")
      .def_static(
          "open",
          [](const Path& folder, Handle* handle) {
            return handle != nullptr ? Checkpoint::open(handle->engine(), folder) : Checkpoint::open(folder);
          },
          "folder"_a, "engine"_a = py::none(), WithoutGil())
      .def_property_readonly("world_size", &Checkpoint::world_size)
      .def_property_readonly("shared", [](const Checkpoint& self) { return as_bytes(self.shared()); })
      .def(
          "own", [](const Checkpoint& self, int rank) { return as_bytes(self.own(rank)); }, "rank"_a)
      .def("weights", &Checkpoint::weights, "optimizer"_a = 0, "model"_a = 0)
      .def(
          "restore", [](const Checkpoint& self, Handle& handle) { self.restore(handle.engine()); }, "engine"_a,
          WithoutGil());
}

void bind_errors(py::module_& module) {
  const py::handle input_error = py::register_local_exception<InputError>(module, "InputError", PyExc_ValueError);
  py::register_local_exception<DamagedCheckpoint>(module, "DamagedCheckpoint", input_error);
  py::register_local_exception<NonFiniteGradient>(module, "NonFiniteGradient", PyExc_RuntimeError);
  py::register_local_exception_translator([](std::exception_ptr error) { // NOLINT(performance-unnecessary-value-param)
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    } catch (const python_error&) { // Raised in Python, under backward.
      torch::translate_exception_to_python(error);
    }
  });
}

/// `body` returns nothing, or the exit status and the message of its failure.
int run_body(const std::function<std::optional<std::pair<int, std::string>>()>& body) {
  constexpr int kBadInput = 2;
  constexpr int kDoesNotFit = 3;
  return run([&] {
    if (const auto failure = body()) {
      const auto& [status, message] = *failure;
      TORCH_CHECK_WITH(OutOfMemoryError, status != kDoesNotFit, message);
      if (status == kBadInput) {
        throw InputError(message);
      }
      throw std::runtime_error(message);
    }
  });
}

} // namespace

PYBIND11_MODULE(_C, module) {
  bind_errors(module);
  bind_config(module);
  bind_weights(module);
  bind_optimizer(module);
  bind_engine(module);
  bind_interop(module);
  bind_checkpoints(module);
  Scope<BuildEmpty>::bind(module, "BuildEmpty");
  Scope<ResidentGuard, at::Tensor>::bind(module, "ResidentGuard");
  module.def("is_paged", &is_paged, "tensor"_a);
  module.def("report_progress", &report_progress);
  module.def("_run", &run_body, WithoutGil());
  module.def("_default_generator", [](at::Device device) { return at::globalContext().defaultGenerator(device); });
}

} // namespace dt::python
