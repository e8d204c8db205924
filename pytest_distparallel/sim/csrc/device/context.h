// Which devices a process sees, which one is current, and whether the process has used any.
#pragma once

#include "identity.h"

namespace sim {

// torch's device index is a signed byte.
constexpr int kMostDevices = 127;

// Works as CUDA_VISIBLE_DEVICES does.
const char* visibility_variable();
c10::DeviceIndex device_count();
// The installed device behind a visible one.
int physical_index(c10::DeviceIndex index);
// Each device's memory, in bytes.
size_t capacity();

c10::DeviceIndex current_device();
void set_device(c10::DeviceIndex index);
// Checks an index, and turns -1 into the current device.
c10::DeviceIndex resolve(c10::DeviceIndex index);

// As with CUDA, the child of a process that has used a device cannot use one.
void initialize();
bool is_initialized();
bool is_in_bad_fork();

}  // namespace sim
