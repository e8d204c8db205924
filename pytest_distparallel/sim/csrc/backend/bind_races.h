// The Python face of races/. It is here since only this unit pays for pybind11's headers.
#pragma once

#include <torch/csrc/utils/pybind.h>

namespace sim {

void bind_races(pybind11::module_& module);

}  // namespace sim
