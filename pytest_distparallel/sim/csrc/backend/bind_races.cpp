#include "bind_races.h"

#include "../races/launches.h"
#include "../races/pinned.h"

namespace sim {
namespace {

namespace py = pybind11;

// Each as a file, a line and a function.
py::list listed(const Lines& lines) {
  py::list found;
  for (auto [code, offset] : lines) {
    found.append(py::make_tuple(py::handle(code->co_filename), PyCode_Addr2Line(code, offset),
                                py::handle(code->co_name)));
  }
  return found;
}

// Its device, its id, and the lines that made it unless torch took it from its pool.
py::object described(std::optional<c10::Stream> stream) {
  if (!stream) return py::none();
  auto made = lines_that_made(*stream);
  return py::make_tuple(+stream->device_index(), stream->id(),
                        made ? py::object(listed(*made)) : py::none());
}

// Python may keep it, and other threads go on waiting.
std::optional<c10::Stream> waited_on(const Launch& launch) {
  std::lock_guard lock(order_mutex());
  return launch.waited_on;
}

void bind_findings(py::module_& module) {
  py::class_<Access>(module, "Access")
      .def_property_readonly(
          "writes",
          [](Access& self) {
            return self.launch->kind == Launch::kFault ? std::nullopt : std::optional(self.writes);
          })
      .def_readonly("dtype", &Access::dtype)
      .def_property_readonly("nbytes", [](Access& self) { return self.region.size(); })
      .def_property_readonly("action", [](Access& self) { return self.launch->action; })
      .def_property_readonly("is_call", [](Access& self) { return self.launch->is_call(); })
      .def_property_readonly("stream", [](Access& self) { return described(self.launch->stream); })
      .def_property_readonly("waited_on",
                             [](Access& self) { return described(waited_on(*self.launch)); })
      .def_property_readonly("lines", [](Access& self) { return listed(self.launch->lines); })
      .def_property_readonly("in_backward_pass",
                             [](Access& self) { return self.launch->in_backward_pass; })
      .def_property_readonly("label", [](Access& self) {
        PyObject* label = self.launch->label.get();
        return py::reinterpret_borrow<py::object>(label ? label : Py_None);
      });
  py::class_<Race>(module, "Race")
      .def_readonly("earlier", &Race::earlier)
      .def_readonly("later", &Race::later)
      .def_property_readonly(
          "is_of_every_byte",
          [](Race& self) { return self.earlier.region.contains(self.later.region); })
      .def_property_readonly("allocated_on",
                             [](Race& self) { return described(self.allocated_on); })
      .def_property_readonly("freed_at", [](Race& self) { return listed(self.freed_at); });
}

// The listener is kept for good, since a device's thread may outlive the interpreter.
void listen(py::object listener, std::vector<std::string> runners, std::string backward_function) {
  bound_stacks(std::move(runners), std::move(backward_function));
  py::handle kept = listener.release();
  listeners().race = [kept](const Race& race) {
    py::gil_scoped_acquire gil;
    kept.attr("on_race")(Race(race));
  };
  listeners().other_device = [kept](c10::DeviceIndex device, bool pins, const Lines& lines) {
    py::gil_scoped_acquire gil;
    kept.attr("on_other_device")(+device, pins, listed(lines));
  };
  listeners().download = [kept] {
    py::gil_scoped_acquire gil;
    kept.attr("on_download")();
  };
}

}  // namespace

void bind_races(py::module_& module) {
  bind_findings(module);
  module.def("listen", listen);
  module.def("begin_watching", [](int own, bool is_strict, bool guards_pages) {
    begin_watching(own, is_strict, guards_pages);
  });
  module.def("end_watching", end_watching);
  module.def("has_used_own_device", has_used_own_device);
  // As if the host had waited for all, which a test that has broken off has not.
  module.def("forget_launches", [] { note_host_wait(all_launches()); });
  module.def("forget_downloads", forget_downloads);
  module.def("label_next_call", [](py::handle label) { label_next_call(label_of(label.ptr())); });
  module.def("race_in_reading", race_in_reading);
  module.def("is_under_way", [](const Access& access) {
    std::lock_guard lock(order_mutex());
    return !known_to_host().has(access.moment);
  });
}

}  // namespace sim
