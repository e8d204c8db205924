// The extension's Python face.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include "../device/context.h"
#include "../device/generator.h"
#include "../device/runtime.h"
#include "backend.h"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  namespace py = pybind11;
  using simccl::GroupOptions, simccl::Simccl;

  module.def("register_device", sim::register_device);
  module.def("initialize", sim::initialize);
  module.def("is_initialized", sim::is_initialized);
  module.def("is_in_bad_fork", sim::is_in_bad_fork);
  module.def("device_count", []() -> int { return sim::device_count(); });
  module.def("current_device", []() -> int { return sim::current_device(); });
  module.def("default_generator", [](int device) { return sim::default_generator(device); });
  module.def("blocked_threads", sim::blocked_threads);
  module.def("is_rewritten", simccl::is_rewritten);
  module.def("is_rewritten_by_default", [] { return simccl::kIsRewrittenByDefault; });
  module.def("binds_itself", simccl::binds_itself);

  py::class_<GroupOptions, c10d::Backend::Options, c10::intrusive_ptr<GroupOptions>>(module,
                                                                                     "Options")
      .def("__deepcopy__", [](const GroupOptions& options, const py::dict&) {
        return c10::make_intrusive<GroupOptions>(options.timeout);
      });
  py::class_<Simccl, c10d::Backend, c10::intrusive_ptr<Simccl>>(module, "Simccl")
      .def(py::init([](simccl::Wire wire, simccl::Connect connect, int global_rank) {
        return c10::make_intrusive<Simccl>(std::move(wire), std::move(connect), global_rank);
      }))
      .def_property_readonly("options", &Simccl::getBackendOptions)
      .def(
          "perform_nocolor_split", [](Simccl& backend, c10::Device) { backend.join_split(); },
          py::call_guard<py::gil_scoped_release>());
}
