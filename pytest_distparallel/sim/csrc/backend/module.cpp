// The extension's Python face.
#include <pybind11/chrono.h>
#include <torch/csrc/Event.h>
#include <torch/csrc/utils/pybind.h>

#include "../device/context.h"
#include "../device/generator.h"
#include "../device/kernels.h"
#include "../device/memory.h"
#include "../device/runtime.h"
#include "backend.h"
#include "bind_races.h"
#include "c10d.h"

namespace py = pybind11;

namespace {

void bind_device(py::module_& module) {
  module.def("register_device", sim::register_device);
  module.def("initialize", sim::initialize);
  module.def("is_initialized", sim::is_initialized);
  module.def("is_in_bad_fork", sim::is_in_bad_fork);
  module.def("visibility_variable", sim::visibility_variable);
  module.def("device_count", []() -> int { return sim::device_count(); });
  module.def("current_device", []() -> int { return sim::current_device(); });
  module.def("default_generator", [](int device) { return sim::default_generator(device); });
  module.def("blocked_threads", sim::blocked_threads);
  module.def("launch_count", sim::launch_count);
  module.def("memory_fraction", [](int device) { return sim::memory_fraction(device); });
  module.def("set_memory_fraction",
             [](double fraction, int device) { sim::memory_fraction(device) = fraction; });
  module.def("pin", [](uintptr_t address, size_t bytes) {
    sim::pin(reinterpret_cast<void*>(address), bytes);
  });
  module.def("unpin", [](uintptr_t address) { sim::unpin(reinterpret_cast<void*>(address)); });
  module.def("resize_storage", sim::resize_storage);
  // torch.Event's own method refuses a subclass.
  module.def("elapsed_time", [](py::handle start, py::handle end) {
    TORCH_CHECK_TYPE(THPEvent_Check(start.ptr()) && THPEvent_Check(end.ptr()), "expected an event");
    auto event = [](py::handle object) {
      return &reinterpret_cast<THPEvent*>(object.ptr())->event;
    };
    return event(start)->elapsedTime(*event(end));
  });
}

void bind_backend(py::module_& module) {
  using simccl::GroupOptions, simccl::Simccl, simccl::Tuning;
  using Options = c10::intrusive_ptr<GroupOptions>;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  module.def("complete_c10d", simccl::complete_c10d);
  module.def("is_rewritten", simccl::is_rewritten);
  module.def("is_rewritten_by_default", [] { return simccl::kIsRewrittenByDefault; });
  module.def("binds_itself", simccl::binds_itself);

  py::class_<Simccl, c10d::Backend, c10::intrusive_ptr<Simccl>> backend(module, "Simccl");
  py::class_<Tuning>(backend, "NCCLConfig", py::dynamic_attr())
      .def(py::init())
      .def_readwrite("blocking", &Tuning::blocking)
      .def_readwrite("cga_cluster_size", &Tuning::cga_cluster_size)
      .def_readwrite("min_ctas", &Tuning::min_ctas)
      .def_readwrite("max_ctas", &Tuning::max_ctas)
      .def_readwrite("net_name", &Tuning::net_name);
  auto copy = [](const GroupOptions& options, const py::args&) {
    return c10::make_intrusive<GroupOptions>(options);
  };
  py::class_<GroupOptions, c10d::Backend::Options, Options>(backend, "Options", py::dynamic_attr())
      .def(py::init<bool>(), py::arg("is_high_priority_stream") = false)
      .def_readwrite("is_high_priority_stream", &GroupOptions::is_high_priority_stream)
      .def_readwrite("config", &GroupOptions::config)
      .def_readwrite("split_from", &GroupOptions::split_from)
      .def("__copy__", copy)
      .def("__deepcopy__", copy);

  // The rewritten NCCL backend is also given its device, and connects at once.
  auto make = [](simccl::Store store, int rank, int size, std::optional<Options> options,
                 std::optional<c10::Device> device) {
    py::gil_scoped_release without_gil;
    auto made = Simccl::make(store, rank, size, options ? **options : GroupOptions());
    if (device) made->eagerConnectSingleDevice(*device);
    return made;
  };
  backend
      .def(py::init(make), py::arg("store"), py::arg("rank"), py::arg("size"),
           py::arg("options") = py::none(), py::arg("device") = py::none())
      .def_property_readonly("options", &Simccl::getBackendOptions)
      .def_property_readonly("uid", &Simccl::uid)
      .def(
          "perform_nocolor_split", [](Simccl& self, c10::Device) { self.stay_out_of_split(); },
          WithoutGil())
      .def("_set_default_timeout", &Simccl::setTimeout)
      .def("_add_ephemeral_timeout", &Simccl::extend_timeout)
      .def("_is_initialized", &Simccl::is_connected)
      .def("get_error", &Simccl::getError)
      // Around the aborts of several groups, which here do not wait for one another.
      .def("_group_start", [](Simccl&) {})
      .def("_group_end", [](Simccl&) {});
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  bind_device(module);
  bind_backend(module);
  sim::bind_races(module);
}
