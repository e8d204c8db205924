#include "runtime.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ApproximateClock.h>
#include <torch/csrc/profiler/stubs/base.h>

#include "context.h"
#include "generator.h"
#include "kernels.h"
#include "memory.h"
#include "streams.h"

namespace sim {
namespace {

using Index = c10::DeviceIndex;

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count() > 0; }
  bool hasPrimaryContext(Index) const override { return is_initialized(); }
  Index deviceCount() const override { return device_count(); }
  Index getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(Index device) const override { set_device(device); }
  Index exchangeDevice(Index device) const override {
    Index previous = current_device();
    set_device(device);
    return previous;
  }
  Index maybeExchangeDevice(Index device) const override { return exchangeDevice(device); }
  const at::Generator& getDefaultGenerator(Index device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(Index device) const override { return new_generator(device); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Device getDeviceFromPtr(void* address) const override {
    return {device_type, device_of(address)};
  }
};

struct OwnHooks final : Hooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// There is no cuDNN, so torch's composite operators choose its native kernels.
struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return isAvailable(); }
  int getNumGPUs() const override { return device_count(); }
  Index current_device() const override { return sim::current_device(); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  std::string showConfig() const override { return "  - CUDA is simulated\n"; }
  void deviceSynchronize(Index device) const override { synchronize_device(device); }
};

struct XpuHooks final : Hooks<at::XPUHooksInterface> {
  bool hasXPU() const override { return isAvailable(); }
#if TORCH_VERSION_MINOR < 16  // Deprecated from then on.
  int32_t getGlobalIdxFromDevice(const c10::Device& device) const override {
    return device.index();
  }
#endif
  Index getNumGPUs() const override { return device_count(); }
  Index current_device() const override { return sim::current_device(); }
  std::string showConfig() const override { return "  - XPU is simulated\n"; }
  void deviceSynchronize(Index device) const override { synchronize_device(device); }
};

// With no CUPTI, the profiler times CUDA's work by events. Ours is done by the host, in its time.
struct HostTimes final : torch::profiler::impl::ProfilerStubs {
  using Event = torch::profiler::impl::ProfilerVoidEventStub;

  void record(Index* device, Event* event, int64_t* nanoseconds) const override {
    auto now = std::make_shared<int64_t>(c10::getTime());
    if (device) *device = current_device();
    if (nanoseconds) *nanoseconds = *now;
    *event = now;
  }
  // In microseconds.
  float elapsed(const Event* start, const Event* end) const override {
    return (*static_cast<int64_t*>(end->get()) - *static_cast<int64_t*>(start->get())) / 1e3;
  }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
  bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> visit) const override {
    for (int device = 0; device < device_count(); ++device) visit(device);
  }
  void synchronize() const override { synchronize_device(-1); }
};

// `import torch` has made its hooks and keeps their address, so ours are built in their place.
template <class Ours, class Interface>
void replace(const Interface& theirs) {
  static_assert(sizeof(Ours) == sizeof(Interface));
  new (const_cast<Interface*>(&theirs)) Ours;
}

// torch refuses to have two accelerators, and its autograd would ask the driver of each.
void forget_cuda() {
  replace<at::CUDAHooksInterface>(at::detail::getCUDAHooks());
  c10::impl::registerDeviceGuard(c10::kCUDA, nullptr);
}

}  // namespace

void register_device(const std::string& type) {
  if (type == "cuda") {
    device_type = c10::kCUDA;
    replace<CudaHooks>(at::detail::getCUDAHooks());
    torch::profiler::impl::registerCUDAMethods(new HostTimes);
  } else if (type == "xpu") {
    device_type = c10::kXPU;
    forget_cuda();
    replace<XpuHooks>(at::detail::getXPUHooks());
  } else {
    at::RegisterPrivateUse1HooksInterface(new OwnHooks);
    // Every build of torch has CUDA's and XPU's.
    register_autocast();
  }
  register_guard();
  c10::SetAllocator(device_type, device_allocator(), UINT8_MAX);
  at::setHostAllocator(device_type, pinned_allocator(), UINT8_MAX);
  Overriding quietly;
  register_fallbacks();
  register_attention();
  register_batch_norm();
  register_composites();
  register_copies();
  register_tensors();
}

}  // namespace sim
