// The operators that make and resize tensors, which no CPU kernel can do for us.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/is_set_to_native.h>
#include <c10/core/DeviceGuard.h>

#include "context.h"
#include "kernels.h"
#include "memory.h"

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
  library.impl("record_stream", [](at::Tensor& tensor, c10::Stream stream) {
    record_stream(tensor.storage().data_ptr(), stream);
  });
  if (device_type != c10::kPrivateUse1) return;
  library.impl("_has_compatible_shallow_copy_type", is_shallow_copyable);
  library_for(autograd_key()).impl("_has_compatible_shallow_copy_type", is_shallow_copyable);
}

}  // namespace sim
