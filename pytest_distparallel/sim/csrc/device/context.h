// Which devices a process sees, which one is current, and whether the process has used any.
#pragma once

#include <c10/core/Device.h>

namespace sim {

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;
constexpr int kInstalledDevices = 8;

c10::DeviceIndex device_count();
// The installed device behind a visible one. SIM_VISIBLE_DEVICES works as CUDA's variable does.
int physical_index(c10::DeviceIndex index);

c10::DeviceIndex current_device();
void set_device(c10::DeviceIndex index);
// Checks an index, and turns -1 into the current device.
c10::DeviceIndex resolve(c10::DeviceIndex index);

// As with CUDA, the child of a process that has used a device cannot use one.
void initialize();
bool is_initialized();
bool is_in_bad_fork();

}  // namespace sim
