#pragma once

#include <dt/engine.h>
#include <dt/errors.h>
#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <stdexcept>

namespace dt::python {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// Python has no scopes, so an engine can be closed before its last reference goes.
class Handle {
 public:
  static inline int made = 0;

  explicit Handle(const Config& config) : engine_(std::make_unique<Engine>(config)) { ++made; }
  ~Handle() { close(); }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  [[nodiscard]] Engine& engine() const {
    if (!engine_) {
      throw InputError("this engine is closed. Make a new one.");
    }
    return *engine_;
  }

  void close() {
    std::unique_ptr<Engine> engine = std::move(engine_);
    const py::gil_scoped_release without_gil;
    engine.reset();
  }

  /// An engine that is destroyed by unwinding does not wait for the other ranks.
  void abandon() {
    std::unique_ptr<Engine> engine = std::move(engine_);
    const py::gil_scoped_release without_gil;
    try {
      const std::unique_ptr<Engine> unwound = std::move(engine);
      throw std::runtime_error("abandoned");
    } catch (const std::runtime_error&) { // NOLINT(bugprone-empty-catch): it has done its work.
    }
  }

 private:
  std::unique_ptr<Engine> engine_;
};

/// Adds dt/interop.h, which only the package itself uses.
void bind_interop(py::module_& module);

} // namespace dt::python
