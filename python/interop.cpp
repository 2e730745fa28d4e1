#include <dt/interop.h>
#include <dt/resident.h>
#include <pybind11/functional.h>
#include <torch/csrc/autograd/python_variable.h>

#include "base/files.h"
#include "base/mappings.h"
#include "base/safetensors.h"
#include "python/handle.h"

namespace dt::python {
namespace {

Weights in_files(const std::map<std::string, at::Tensor>& named) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(named.size());
  for (const auto& [name, tensor] : named) {
    tensors.push_back(tensor);
  }
  Weights weights;
  auto entry = named.begin();
  for (auto& stored : find_in_files(tensors)) {
    if (stored) {
      weights.set(entry->first, std::move(*stored));
    }
    ++entry;
  }
  return weights;
}

/// Returns a private mapping of its own, or nothing if the file has been written to since it was found.
std::optional<at::Tensor> map_again(const Weights& found, const std::string& name) try {
  file_range_of(found.at(name))->file->check_unchanged();
  return found.at(name).read();
} catch (const InputError&) {
  return std::nullopt;
}

std::uintptr_t storage_id(const at::Tensor& tensor) {
  return tensor.has_storage() ? reinterpret_cast<std::uintptr_t>(tensor.storage().unsafeGetStorageImpl()) : 0;
}

/// Whether nothing but Python has the tensor, and nothing but the tensor has its memory.
bool is_sole_owner(py::handle given) {
  const at::Tensor& tensor = THPVariable_Unpack(given.ptr());
  const c10::Storage& storage = tensor.storage();
  const bool has_object = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  return tensor.use_count() == 1 && storage.use_count() == (has_object ? 2 : 1) && storage.resizable() &&
         tensor.is_contiguous() && tensor.nbytes() == storage.nbytes();
}

bool is_upload_or_copy_of_paged(py::handle source, py::handle copy) {
  if (!THPVariable_CheckExact(copy.ptr()) || !THPVariable_Check(source.ptr())) {
    return false;
  }
  const at::Tensor& original = THPVariable_Unpack(source.ptr());
  const at::Tensor& result = THPVariable_Unpack(copy.ptr());
  return !result.is_cpu() && !is_paged(result) && (original.is_cpu() || is_paged(original));
}

void bind_paging(py::module_& module) {
  using Tensors = std::vector<at::Tensor>;
  module.def("_in_files", &in_files, WithoutGil())
      .def("_map_again", &map_again)
      .def("_lazy_copy", &interop::lazy_copy)
      .def("_original_of", &interop::original_of)
      .def("_has_home", &interop::has_home)
      .def("_writes_to", &interop::writes_to)
      // torch's own way to a storage makes a Python object for it, which then counts as a user.
      .def("_storage_id", &storage_id)
      .def("_storage_users", [](const at::Tensor& tensor) { return tensor.storage().use_count(); })
      .def("_weak_storage",
           [](const at::Tensor& tensor) {
             return reinterpret_cast<std::uintptr_t>(
                 c10::raw::intrusive_ptr::make_weak(tensor.storage().unsafeGetStorageImpl()));
           })
      .def("_owns_memory", [](const at::Tensor& tensor) { return tensor.storage().resizable(); })
      .def("_is_sole_owner", &is_sole_owner)
      .def("_is_upload_or_copy_of_paged", &is_upload_or_copy_of_paged)
      .def("_loose_bytes", [](Handle& handle) { return interop::loose_bytes(handle.engine()); })
      .def("_drop_weight_cache", &interop::drop_weight_cache, WithoutGil())
      .def("_call_resident",
           [](const Tensors& read, const Tensors& written, const py::function& kernel) {
             py::object result;
             {
               const py::gil_scoped_release without_gil;
               interop::call_resident(read, written, [&] {
                 const py::gil_scoped_acquire with_gil;
                 result = kernel();
               });
             }
             return result;
           })
      .def("_call_with_paging", [](const py::function& code) {
        py::object result;
        interop::call_with_paging([&] { result = code(); });
        return result;
      });
}

void bind_saving(py::module_& module) {
  py::class_<interop::SavedTensor, std::shared_ptr<interop::SavedTensor>>(module, "_SavedTensor")
      .def("get", &interop::SavedTensor::get, WithoutGil());
  module.def("_save_for_backward", [](Handle& handle, py::handle tensor) {
    const bool is_parameter = PyObject_TypeCheck(tensor.ptr(), reinterpret_cast<PyTypeObject*>(ParameterClass)) != 0;
    return interop::save_for_backward(handle.engine(), tensor.cast<at::Tensor>(), is_parameter);
  });
}

} // namespace

void bind_interop(py::module_& module) {
  using Stepping = std::vector<std::tuple<at::Tensor, std::size_t, std::int64_t>>;
  const auto on_engine = []<typename Result, typename... Arguments>(Result (*function)(Engine&, Arguments...)) {
    return [function](Handle& handle, Arguments... arguments) { return function(handle.engine(), arguments...); };
  };
  module.def("_expose", &interop::expose, WithoutGil())
      .def("_backward", on_engine(&interop::backward), WithoutGil())
      .def(
          "_step",
          [](Optimizer& optimizer, std::vector<OptimizerOptions> groups, const Stepping& given) {
            std::vector<interop::Stepping> parameters;
            for (const auto& [parameter, group, steps] : given) {
              parameters.push_back({parameter, group, steps});
            }
            return interop::step(optimizer, std::move(groups), parameters);
          },
          WithoutGil())
      .def("_state_of", &interop::state_of, WithoutGil())
      .def("_steps_of", &interop::steps_of)
      .def("_assign", &interop::assign, WithoutGil())
      .def("_keep_values", &interop::keep_values, WithoutGil())
      .def("_begin_lockstep", on_engine(&interop::begin_lockstep), WithoutGil())
      .def("_end_lockstep", on_engine(&interop::end_lockstep), WithoutGil())
      .def("_page_out", on_engine(&interop::page_out), WithoutGil())
      .def("_set_loss_scale", on_engine(&interop::set_loss_scale))
      .def("_engines_made", [] { return Handle::made; })
      .def("_simulate_cuda", &interop::simulate_cuda)
      .def("_see_phase", on_engine(&interop::see_phase))
      .def("_see_step", on_engine(&interop::see_step))
      .def(
          "_end_dry_run",
          [](Handle& handle) {
            const Plan plan = interop::end_dry_run(handle.engine());
            return std::pair(plan.fits == true, plan.summary);
          },
          WithoutGil());
  module.def("_wait_for_autograd", &interop::wait_for_autograd, WithoutGil());
  bind_paging(module);
  bind_saving(module);
}

} // namespace dt::python
