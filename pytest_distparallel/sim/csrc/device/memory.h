// Device memory is host memory that only the device's own code sees as such.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace sim {

class History;

c10::Allocator* device_allocator();
at::HostAllocator* pinned_allocator();
c10::DeviceIndex device_of(const void* address);
struct PinnedBlock {
  const char* start;
  size_t bytes;
  // Unlike memory that the program has registered, it has its pages to itself.
  bool is_ours;
};
std::optional<PinnedBlock> pinned_block(const void* address);
inline bool is_pinned(const void* address) { return pinned_block(address).has_value(); }
// Null for memory that somebody else owns, as after from_blob.
History* history_of(const c10::Storage& storage);
void record_stream(const c10::DataPtr& memory, c10::Stream stream);
// The part of its capacity that this process may use, as in set_per_process_memory_fraction.
double& memory_fraction(c10::DeviceIndex device);
// Out of memory if the device would be too, and otherwise a refusal.
[[noreturn]] void host_lacks(size_t bytes, c10::DeviceIndex device);
// As cudaHostRegister and cudaHostUnregister do.
void pin(const void* address, size_t bytes, bool is_ours = false);
void unpin(const void* address);
// How many bytes of its storage a tensor needs.
size_t extent_of(const at::Tensor& tensor);

// A CPU tensor over the same memory, which keeps that memory alive for queued work.
at::Tensor on_host(const at::Tensor& tensor);
// The reverse, for a new CPU tensor that nothing else refers to.
at::Tensor adopt(const at::Tensor& host, c10::DeviceIndex device);
// Gives `tensor` the shape and the memory that a kernel has given its `on_host` twin.
void follow(const at::Tensor& tensor, const at::Tensor& host);
void resize_storage(const c10::Storage& storage, size_t bytes);

// Within this, operators on CPU tensors do nothing but compute.
class BareOperators {
 public:
  BareOperators() { ++depth_; }
  ~BareOperators() { --depth_; }
  static bool is_active() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset};
};

}  // namespace sim
