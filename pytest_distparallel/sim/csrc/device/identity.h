// Which device type the simulated device is, in which torch, and registering kernels under it.
#pragma once

#include <c10/core/Device.h>
#include <torch/library.h>
#include <torch/version.h>

namespace sim {

constexpr bool is_torch_from(int major, int minor) {
  return TORCH_VERSION_MAJOR > major ||
         (TORCH_VERSION_MAJOR == major && TORCH_VERSION_MINOR >= minor);
}

// PrivateUse1 for `sim`, or CUDA or XPU. Set once, before anything is registered.
inline c10::DeviceType device_type = c10::kPrivateUse1;

inline bool is_ours(c10::Device device) { return device.type() == device_type; }

template <class Value>
Value by_type(Value for_sim, Value for_cuda, Value for_xpu) {
  return device_type == c10::kCUDA ? for_cuda : device_type == c10::kXPU ? for_xpu : for_sim;
}

// As errors spell it.
inline const char* device_label() { return by_type<const char*>("sim", "CUDA", "XPU"); }

inline c10::DispatchKey dispatch_key() {
  using Key = c10::DispatchKey;
  return by_type(Key::PrivateUse1, Key::CUDA, Key::XPU);
}

inline c10::DispatchKey autograd_key() {
  return c10::getAutogradKeyFromBackend(c10::toBackendComponent(dispatch_key()));
}

// Never destroyed, which would take its kernels away.
inline torch::Library& library_for(c10::DispatchKey key, const char* space = "aten") {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

// Within this, torch does not warn that a kernel takes the place of one of its own.
class Overriding final : c10::WarningHandler {
  void process(const c10::Warning&) override {}

  c10::WarningUtils::WarningHandlerGuard guard_{this};
  // Or the one warning that torch gives would be used up.
  c10::WarningUtils::WarnAlways always_;
};

// The plugin knows these words, and reports the test as unsupported (refusals.py).
[[noreturn]] inline void refuse(const std::string& what) {
  C10_THROW_ERROR(NotImplementedError, "the simulated device does not model " + what);
}

}  // namespace sim
