// Copies to, from and between devices, which wait where CUDA's do (copy_kernel_cuda in Copy.cu).
#include <ATen/ops/_to_copy_native.h>
#include <c10/core/DeviceGuard.h>

#include "../races/guard_pages.h"
#include "../races/launches.h"
#include "../races/pinned.h"
#include "context.h"
#include "kernels.h"
#include "memory.h"
#include "streams.h"

namespace sim {
namespace {

c10::Stream stream_for(const at::Tensor& tensor) { return current_stream(tensor.device().index()); }

// Whether the stream itself moves this side's bytes. Otherwise the host does, through a temporary
// (copy_requires_temporaries).
bool is_direct(const at::Tensor& side, const at::Tensor& to, const at::Tensor& from) {
  if (is_ours(side.device())) return true;
  if (!side.is_cpu() || !side.has_storage() || !is_pinned(side.storage().data())) return false;
  bool is_one_run = to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
                    to.strides() == from.strides() && to.is_non_overlapping_and_dense();
  return is_one_run || (side.is_contiguous() && side.numel() == to.numel());
}

// Between two devices it runs on the source's stream, and each stream waits for the other.
void note_copy(const at::Tensor& to, const at::Tensor& from, bool blocks) {
  const char* action = from.is_cpu() ? "a copy to the device"
                       : to.is_cpu() ? "a copy to the host"
                                     : "a copy";
  Touches on_stream, on_host;
  add_touch(is_direct(from, to, from) ? on_stream : on_host, from, false);
  add_touch(is_direct(to, to, from) ? on_stream : on_host, to, true);
  c10::Stream stream = stream_for(is_ours(from.device()) ? from : to);
  bool crosses = is_ours(to.device()) && to.device() != stream.device();
  if (from.is_cpu()) note_host_use(action, on_host);
  if (crosses) order_after(stream, past_of(stream_for(to)));
  note_kernel(stream, action, on_stream);
  if (crosses) order_after(stream_for(to), past_of(stream));
  if (blocks) note_host_wait(past_of(stream));
  if (to.is_cpu()) note_host_use(action, on_host);
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  count_launch();
  BareOperators bare;
  at::Tensor target = on_host(to), source = on_host(from);
  c10::Stream stream = stream_for(is_ours(to.device()) ? to : from);
  bool is_from_peer = is_ours(from.device()) && from.device() != stream.device();
  if (is_from_peer) drain(stream_for(from));
  bool blocks = (to.is_cpu() || from.is_cpu()) && !(non_blocking && is_direct(to, to, from));
  lift_guards(to);
  std::vector<Access> unread = lift_guards(from);
  bool is_queued = !blocks && !catch_up(stream);
  if (is_queued) {
    bool is_read_later = !is_from_peer && is_direct(from, to, from);
    at::Tensor expanded = (is_read_later ? source : source.clone()).expand(target.sizes());
    queue_kernel(stream, [target = target.alias(), expanded] {
      BareOperators bare;
      target.copy_(expanded);
    });
  } else {
    drain(stream);
    target.copy_(source);
  }
  // torch returns at once from these.
  if (to.numel() == 0 || to.is_same(from) || !is_watching()) return to;
  note_copy(to, from, blocks);
  if (to.is_cpu() && !blocks) {
    note_download(past_of(stream));
    if (auto download = take_download(to)) unread.push_back(*download);
  }
  if (!is_queued && guards_pages()) std::ranges::for_each(unread, guard);
  return to;
}

// The memory that torch pins for a non-blocking copy belongs with its source, whichever device is
// current, and so is no use of another rank's.
at::Tensor to_copy(const at::Tensor& from, std::optional<at::ScalarType> dtype,
                   std::optional<at::Layout> layout, std::optional<at::Device> device,
                   std::optional<bool> pin_memory, bool non_blocking,
                   std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard;
  if (device && device->is_cpu() && is_ours(from.device())) guard.reset_device(from.device());
  return at::native::_to_copy(from, dtype, layout, device, pin_memory, non_blocking, format);
}

}  // namespace

void register_copies() {
  auto& library = library_for(dispatch_key());
  library.impl("copy_", copy);
  library.impl("_to_copy", to_copy);
}

}  // namespace sim
