// The operators that make, resize and copy tensors, which no CPU kernel can do for us.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/is_set_to_native.h>
#include <c10/core/DeviceGuard.h>

#include "../races/launches.h"
#include "../races/pinned.h"
#include "context.h"
#include "kernels.h"
#include "memory.h"
#include "streams.h"

namespace sim {
namespace {

c10::DispatchKeySet keys() { return c10::DispatchKeySet(dispatch_key()); }

void check_not_pinned(std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
}

bool marks_uninitialized_memory() {
  at::Context& flags = at::globalContext();
  return flags.deterministicAlgorithms() && flags.deterministicFillUninitializedMemory();
}

at::Tensor uninitialized(at::Tensor tensor) {
  return marks_uninitialized_memory() ? at::native::fill_empty_deterministic_(tensor) : tensor;
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  check_not_pinned(pin_memory);
  c10::OptionalDeviceGuard guard(device);
  return uninitialized(at::detail::empty_generic(size, device_allocator(), keys(),
                                                 c10::dtype_or_default(dtype), format));
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool> pin_memory) {
  check_not_pinned(pin_memory);
  c10::OptionalDeviceGuard guard(device);
  return uninitialized(at::detail::empty_strided_generic(size, stride, device_allocator(), keys(),
                                                         c10::dtype_or_default(dtype)));
}

void grow(const at::Tensor& tensor, size_t needed) {
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

// The memory comes first, so that a tensor for which there is none stays as it was.
const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef size,
                         std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != size) {
    at::detail::check_size_nonnegative(size);
    int64_t bytes_before = tensor.storage().nbytes();
    grow(tensor, at::detail::computeStorageNbytesContiguous(size, tensor.itemsize(),
                                                            tensor.storage_offset()));
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    if (marks_uninitialized_memory()) at::native::fill_resize_deterministic_(tensor, bytes_before);
  }
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

at::Tensor& set_view(at::Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef size,
                     at::IntArrayRef stride) {
  at::native::checkSetStorage(tensor, std::move(storage), offset, size, stride);
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_offset(offset);
  stride.empty() ? impl.set_sizes_contiguous(size) : impl.set_sizes_and_strides(size, stride);
  grow(tensor, extent_of(tensor));
  return tensor;
}

at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage) {
  int64_t length = storage.nbytes() / tensor.itemsize();
  return set_view(tensor, std::move(storage), 0, length, {});
}

at::Tensor& set_tensor(at::Tensor& tensor, const at::Tensor& source) {
  if (tensor.is_same(source)) return tensor;
  return set_view(tensor, source.storage(), source.storage_offset(), source.sizes(),
                  source.strides());
}

at::Tensor& set_nothing(at::Tensor& tensor) {
  return set_tensor(tensor, at::empty({0}, tensor.options()));
}

c10::Stream stream_for(const at::Tensor& tensor) { return current_stream(tensor.device().index()); }

// Between two devices it runs on the source's stream, and each stream waits for the other.
void note_copy(const at::Tensor& to, const at::Tensor& from) {
  c10::Stream stream = stream_for(is_ours(from.device()) ? from : to);
  bool crosses = is_ours(to.device()) && to.device() != stream.device();
  if (crosses) order_after(stream, past_of(stream_for(to)));
  Touches touches;
  add_touch(touches, from, false);
  add_touch(touches, to, true);
  note_kernel(stream,
              from.is_cpu() ? "a copy to the device"
              : to.is_cpu() ? "a copy to the host"
                            : "a copy",
              touches);
  if (crosses) order_after(stream_for(to), past_of(stream));
}

// Blocks the host where CUDA's copy does (copy_kernel_cuda in Copy.cu).
at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  count_launch();
  BareOperators bare;
  at::Tensor target = on_host(to), source = on_host(from);
  c10::Stream stream = stream_for(is_ours(to.device()) ? to : from);
  if (is_ours(from.device()) && from.device() != stream.device()) drain(stream_for(from));
  bool is_within_reach =
      from.device() == stream.device() || (from.has_storage() && is_pinned(from.storage().data()));
  bool is_pageable = to.is_cpu() && !is_pinned(to.storage().data());
  bool blocks = (to.is_cpu() || from.is_cpu()) && (!non_blocking || is_pageable);
  for (auto* side : {&std::as_const(to), &from}) open_for_copy(*side);
  bool is_queued = !blocks && !catch_up(stream);
  if (is_queued) {
    at::Tensor expanded = (is_within_reach ? source : source.clone()).expand(target.sizes());
    queue_kernel(stream, [target = target.alias(), expanded] {
      BareOperators bare;
      target.copy_(expanded);
    });
  } else {
    drain(stream);
    target.copy_(source);
  }
  // torch returns at once from these.
  if (to.numel() == 0 || to.is_same(from)) return to;
  note_copy(to, from);
  if (blocks) {
    note_host_wait(past_of(stream));
  } else if (to.is_cpu() && is_watching()) {
    note_download();
    if (!is_queued && guards_pages()) guard_download(to);
  }
  return to;
}

// torch says no for a device from outside. Module.to() then replaces each parameter, which unties
// shared weights; CUDA keeps them (TensorImpl::has_compatible_shallow_copy_type).
bool is_shallow_copyable(const at::Tensor& one, const at::Tensor& other) {
  auto is_dense = [](const at::Tensor& tensor) {
    return tensor.layout() == c10::kStrided && (tensor.is_cpu() || is_ours(tensor.device()));
  };
  return (is_dense(one) && is_dense(other)) ||
         one.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(other.key_set());
}

}  // namespace

void register_tensors() {
  auto& library = library_for(dispatch_key());
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_", set_nothing);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("_efficientzerotensor", [](at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                                          std::optional<at::Layout> layout,
                                          std::optional<at::Device> device, std::optional<bool>) {
    return empty(size, dtype, layout, device, false, std::nullopt).zero_();
  });
  library.impl("copy_", copy);
  library.impl("record_stream", [](at::Tensor& tensor, c10::Stream stream) {
    record_stream(tensor.storage().data_ptr(), stream);
  });
  if (device_type != c10::kPrivateUse1) return;
  library.impl("_has_compatible_shallow_copy_type", is_shallow_copyable);
  library_for(autograd_key()).impl("_has_compatible_shallow_copy_type", is_shallow_copyable);
}

}  // namespace sim
