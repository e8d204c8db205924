#include "memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_set>

#include "../races/guard_pages.h"
#include "../races/launches.h"
#include "../races/pinned.h"
#include "context.h"
#include "streams.h"

namespace sim {
namespace {

using c10::CachingDeviceAllocator::DeviceStats;

// CUDA's caching allocator rounds each block up to this (kMinBlockSize).
constexpr size_t kBlockSize = 512;
constexpr std::array kByteCounts = {&DeviceStats::allocated_bytes, &DeviceStats::active_bytes,
                                    &DeviceStats::reserved_bytes, &DeviceStats::requested_bytes};

std::mutex memory_mutex;
auto& statistics = *new std::array<DeviceStats, kMostDevices>;
auto& fractions = *new std::vector<double>(kMostDevices, 1);
auto& pinned_blocks = *new std::map<const char*, PinnedBlock, std::greater<>>;
struct Allocation;
auto& allocations = *new std::unordered_set<const Allocation*>;

// Counts as allocated while a tensor has it, although queued work may keep `host` for longer.
struct Allocation {
  c10::Storage host;
  c10::DeviceIndex device;
  size_t bytes = (host.nbytes() + kBlockSize - 1) / kBlockSize * kBlockSize;
  History history = new_history(current_stream(device), bytes);

  Allocation(c10::Storage memory, c10::DeviceIndex index) : host(std::move(memory)), device(index) {
    std::lock_guard lock(memory_mutex);
    allocations.insert(this);
    count(&c10::CachingAllocator::Stat::increase);
  }

  ~Allocation() {
    note_free(history);
    std::lock_guard lock(memory_mutex);
    allocations.erase(this);
    count(&c10::CachingAllocator::Stat::decrease);
  }

  void count(void (c10::CachingAllocator::Stat::*change)(size_t)) const {
    (statistics[device].allocation[0].*change)(bytes > 0);
    for (auto field : kByteCounts) ((statistics[device].*field)[0].*change)(bytes);
  }

  static void release(void* context) { delete static_cast<Allocation*>(context); }
  static Allocation* of(const c10::DataPtr& memory) {
    return memory.cast_context<Allocation>(&release);
  }
};

size_t allocated_on(c10::DeviceIndex device) {
  std::lock_guard lock(memory_mutex);
  return statistics[device].allocated_bytes[0].current;
}

void check_room(size_t bytes, c10::DeviceIndex device) {
  initialize();
  size_t allowed = capacity() * fractions[device], used = allocated_on(device);
  if (bytes == 0 || bytes <= allowed - std::min(used, allowed)) return;
  {
    std::lock_guard lock(memory_mutex);
    ++statistics[device].num_ooms;
  }
  using c10::CachingAllocator::format_size;
  // Libraries that look for a batch size know these first words.
  C10_THROW_ERROR(OutOfMemoryError, c10::str(device_label(), " out of memory. Tried to allocate ",
                                             format_size(bytes), ". Simulated device ", +device,
                                             " has a capacity of ", format_size(allowed),
                                             ", of which ", format_size(used), " is allocated."));
}

// Checked before the host is asked, which may have less than the device.
c10::Storage new_memory(size_t bytes, c10::DeviceIndex device) {
  check_room(bytes, device);
  try {
    return c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetDefaultCPUAllocator(),
                        true);
  } catch (const c10::Error&) {
    host_lacks(bytes, device);
  }
}

c10::DataPtr pointer_to(const c10::Storage& host, c10::DeviceIndex device) {
  check_room(host.nbytes(), device);
  if (host.nbytes() > 0) note_allocation(device, false);
  auto* allocation = new Allocation(host, device);
  return {host.mutable_data(), allocation, &Allocation::release, {device_type, device}};
}

c10::Storage host_storage(const c10::Storage& storage) {
  if (auto* allocation = Allocation::of(storage.data_ptr())) return allocation->host;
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
    return pointer_to(new_memory(bytes, current_device()), current_device());
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    drain(current_stream(-1));
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  // Nothing is cached: races/history.cpp finds what a cache would hand out too early.
  void emptyCache(c10::MempoolId_t) override { note_empty_cache(); }
  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    record_stream(memory, stream);
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return {capacity() - std::min(capacity(), allocated_on(resolve(device))), capacity()};
  }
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
    if (bytes == 0) return {nullptr, c10::kCPU};
    if (!BareOperators::is_active()) note_allocation(current_device(), true);
    void* address = std::aligned_alloc(page_size(), in_whole_pages(bytes));
    TORCH_CHECK(address, "this machine cannot pin ", c10::CachingAllocator::format_size(bytes));
    pin(address, bytes, true);
    return {address, address, &release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  static void release(void* address) {
    unpin(address);
    std::free(address);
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

c10::DeviceIndex device_of(const void* address) {
  std::lock_guard lock(memory_mutex);
  for (const Allocation* each : allocations) {
    auto offset = static_cast<const char*>(address) - static_cast<const char*>(each->host.data());
    if (static_cast<size_t>(offset) < each->host.nbytes()) return each->device;
  }
  return current_device();
}

std::optional<PinnedBlock> pinned_block(const void* address) {
  auto* byte = static_cast<const char*>(address);
  std::lock_guard lock(memory_mutex);
  auto block = pinned_blocks.lower_bound(byte);
  bool is_within = block != pinned_blocks.end() && byte < block->first + block->second.bytes;
  return is_within ? std::optional(block->second) : std::nullopt;
}

History* history_of(const c10::Storage& storage) {
  auto* allocation = Allocation::of(storage.data_ptr());
  return allocation ? &allocation->history : nullptr;
}

void record_stream(const c10::DataPtr& memory, c10::Stream stream) {
  std::lock_guard lock(order_mutex());
  if (auto* allocation = Allocation::of(memory)) allocation->history.record_stream(stream);
}

double& memory_fraction(c10::DeviceIndex device) { return fractions[resolve(device)]; }

void host_lacks(size_t bytes, c10::DeviceIndex device) {
  check_room(bytes, device);
  refuse(c10::str("a tensor of ", c10::CachingAllocator::format_size(bytes),
                  ", for which this machine has too little memory"));
}

void pin(const void* address, size_t bytes, bool is_ours) {
  auto* start = static_cast<const char*>(address);
  std::lock_guard lock(memory_mutex);
  pinned_blocks[start] = {start, bytes, is_ours};
}

void unpin(const void* address) {
  if (auto block = pinned_block(address)) forget_pinned(*block);
  std::lock_guard lock(memory_mutex);
  pinned_blocks.erase(static_cast<const char*>(address));
}

size_t extent_of(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

at::Tensor on_host(const at::Tensor& tensor) {
  if (!tensor.defined() || !is_ours(tensor.device())) return tensor;
  TORCH_CHECK(
      tensor.numel() == 0 || tensor.storage().nbytes() >= extent_of(tensor), device_label(),
      " error: an illegal memory access was encountered: the storage has been freed or shrunk");
  return tensor_like(tensor, host_storage(tensor.storage()), c10::DispatchKey::CPU);
}

at::Tensor adopt(const at::Tensor& host, c10::DeviceIndex device) {
  if (!host.defined()) return host;
  if (host.layout() != c10::kStrided || host.is_quantized() || host.is_nested()) {
    refuse("sparse, nested or quantized tensors");
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), host.storage().nbytes(),
                       pointer_to(host.storage(), device), device_allocator(), true);
  return tensor_like(host, std::move(storage), dispatch_key());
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
  c10::DeviceIndex device = resolve(storage.device().index());
  c10::Storage from = host_storage(storage), to = new_memory(bytes, device);
  c10::Stream stream = current_stream(device);
  size_t kept = std::min(bytes, storage.nbytes());
  auto note = [&](bool writes) {
    Touch touch{storage, Region::of_bytes(storage.data(), kept), writes, at::kByte};
    if (kept) note_kernel(stream, "resize_", {touch});
  };
  note_resize(storage);
  note(false);
  auto copy = [=] { std::memcpy(to.mutable_data(), from.data(), kept); };
  if (kept) catch_up(stream) ? copy() : queue_kernel(stream, copy);
  storage.set_data_ptr_noswap(pointer_to(to, device));
  storage.set_nbytes(bytes);
  note(true);
}

}  // namespace sim
