#include "runtime.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "context.h"
#include "generator.h"
#include "kernels.h"
#include "memory.h"

namespace sim {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  using Index = c10::DeviceIndex;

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
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace

void register_device() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(kDeviceType, device_allocator());
  at::setHostAllocator(kDeviceType, pinned_allocator());
  register_kernels();
}

}  // namespace sim
