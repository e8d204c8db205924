#include "memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "context.h"
#include "streams.h"

namespace sim {
namespace {

using c10::CachingDeviceAllocator::DeviceStats;

// CUDA's caching allocator rounds each block up to this (kMinBlockSize).
constexpr size_t kBlockSize = 512;
constexpr std::array kByteCounts = {&DeviceStats::allocated_bytes, &DeviceStats::active_bytes,
                                    &DeviceStats::reserved_bytes};

std::mutex memory_mutex;
auto& statistics = *new std::array<DeviceStats, kInstalledDevices>;
auto& pinned_blocks = *new std::map<const char*, size_t, std::greater<>>;

// Counts as allocated while a tensor has it, although queued work may keep `host` for longer.
struct Allocation {
  c10::Storage host;
  c10::DeviceIndex device;
  size_t bytes = (host.nbytes() + kBlockSize - 1) / kBlockSize * kBlockSize;

  void count(void (c10::CachingAllocator::Stat::*change)(size_t)) const {
    std::lock_guard lock(memory_mutex);
    (statistics[device].allocation[0].*change)(bytes > 0);
    for (auto field : kByteCounts) ((statistics[device].*field)[0].*change)(bytes);
  }

  static void release(void* context) {
    std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    allocation->count(&c10::CachingAllocator::Stat::decrease);
  }
};

c10::DataPtr pointer_to(const c10::Storage& host, c10::DeviceIndex device) {
  initialize();
  auto* allocation = new Allocation{host, device};
  allocation->count(&c10::CachingAllocator::Stat::increase);
  return {host.mutable_data(), allocation, &Allocation::release, {kDeviceType, device}};
}

c10::Storage host_storage(const c10::Storage& storage) {
  if (auto* allocation = storage.data_ptr().cast_context<Allocation>(&Allocation::release)) {
    return allocation->host;
  }
  // Memory that somebody else owns, as after from_blob.
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          c10::DataPtr(storage.mutable_data(), c10::kCPU)};
}

at::Tensor tensor_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         c10::DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
  if (model.is_conj()) tensor._set_conj(true);
  if (model.is_neg()) tensor._set_neg(true);
  return tensor;
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    c10::Storage host(c10::Storage::use_byte_size_t(), bytes, c10::GetDefaultCPUAllocator(), true);
    return pointer_to(host, current_device());
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    synchronize(current_stream(-1));
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  // Nothing is cached, so memory is never reused while a stream still needs it.
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(memory_mutex);
    return statistics[resolve(device)];
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    reset(device, &c10::CachingAllocator::Stat::reset_peak);
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    reset(device, &c10::CachingAllocator::Stat::reset_accumulated);
  }
  static void reset(c10::DeviceIndex device, void (c10::CachingAllocator::Stat::*how)()) {
    std::lock_guard lock(memory_mutex);
    DeviceStats& stats = statistics[resolve(device)];
    (stats.allocation[0].*how)();
    for (auto field : kByteCounts) ((stats.*field)[0].*how)();
  }
};

// Like the device's memory, it is never cached.
struct PinnedMemory final : at::HostAllocator {
  bool record_event(void* address, void*, c10::Stream) override { return is_pinned(address); }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
  c10::DataPtr allocate(size_t bytes) override {
    void* address = c10::alloc_cpu(bytes);
    std::lock_guard lock(memory_mutex);
    if (address) pinned_blocks[static_cast<char*>(address)] = bytes;
    return {address, address, &release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  static void release(void* address) {
    std::lock_guard lock(memory_mutex);
    pinned_blocks.erase(static_cast<char*>(address));
    c10::free_cpu(address);
  }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceMemory;
  return allocator;
}

at::HostAllocator* pinned_allocator() {
  static auto* allocator = new PinnedMemory;
  return allocator;
}

bool is_pinned(const void* address) {
  auto* byte = static_cast<const char*>(address);
  std::lock_guard lock(memory_mutex);
  auto block = pinned_blocks.lower_bound(byte);
  return block != pinned_blocks.end() && byte < block->first + block->second;
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone()) return tensor;
  TORCH_CHECK(tensor.numel() == 0 || tensor.storage().nbytes() > 0,
              "sim error: an illegal memory access was encountered: the storage has been freed");
  return tensor_like(tensor, host_storage(tensor.storage()), c10::DispatchKey::CPU);
}

at::Tensor adopt(const at::Tensor& host, c10::DeviceIndex device) {
  if (!host.defined()) return host;
  TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == c10::kStrided && !host.is_quantized(),
                              "sim has only dense tensors, not ", host.toString());
  c10::Storage storage(c10::Storage::use_byte_size_t(), host.storage().nbytes(),
                       pointer_to(host.storage(), device), device_allocator(), true);
  return tensor_like(host, std::move(storage), c10::DispatchKey::PrivateUse1);
}

void follow(const at::Tensor& tensor, const at::Tensor& host) {
  const c10::Storage& storage = tensor.storage();
  if (storage.data() != host.storage().data()) {
    storage.set_data_ptr_noswap(pointer_to(host.storage(), tensor.device().index()));
    storage.set_nbytes(host.storage().nbytes());
  }
  if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                        host.storage_offset());
  }
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::Storage from = host_storage(storage);
  c10::Storage to(c10::Storage::use_byte_size_t(), bytes, c10::GetDefaultCPUAllocator(), true);
  c10::DeviceIndex device = resolve(storage.device().index());
  if (size_t kept = std::min(bytes, storage.nbytes())) {
    auto copy = [=] { std::memcpy(to.mutable_data(), from.data(), kept); };
    c10::Stream stream = current_stream(device);
    catch_up(stream) ? copy() : queue_kernel(stream, copy);
  }
  storage.set_data_ptr_noswap(pointer_to(to, device));
  storage.set_nbytes(bytes);
}

}  // namespace sim
