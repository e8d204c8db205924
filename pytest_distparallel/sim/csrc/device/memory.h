// Device memory is host memory that only the device's own code sees as such.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace sim {

c10::Allocator* device_allocator();
at::HostAllocator* pinned_allocator();
bool is_pinned(const void* address);

// A CPU tensor over the same memory, which keeps that memory alive for queued work.
at::Tensor on_host(const at::Tensor& tensor);
// The reverse, for a new CPU tensor that nothing else refers to.
at::Tensor adopt(const at::Tensor& host, c10::DeviceIndex device);
// Gives `tensor` the shape and the memory that a kernel has given its `on_host` twin.
void follow(const at::Tensor& tensor, const at::Tensor& host);
void resize_storage(const c10::Storage& storage, size_t bytes);

// Within this, operators on CPU tensors do nothing but compute.
struct BareOperators {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset};
};

}  // namespace sim
