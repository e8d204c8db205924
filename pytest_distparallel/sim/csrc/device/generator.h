// Random numbers that come from a seed and an offset, as those of CUDA's Philox generator do.
#pragma once

#include <ATen/core/Generator.h>

namespace sim {

at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);
// Moves a generator on by one kernel, and returns the seed of that kernel's numbers.
uint64_t draw_seed(at::Generator generator);

}  // namespace sim
