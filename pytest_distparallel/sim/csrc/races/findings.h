// What is kept of a launch, and what the plugin is told of a mistake.
#pragma once

#include <c10/core/ScalarType.h>

#include <functional>
#include <optional>

#include "lines.h"
#include "order.h"
#include "regions.h"

namespace sim {

// A kernel, a copy or a call of a process group; or the host's own use of pinned memory.
struct Launch {
  // A page fault does not say whether it was a read or a write.
  enum Kind { kKernel, kCollective, kTransfer, kHost, kFault };

  Kind kind;
  std::string action;
  // The current stream, although a call runs on its communicator's.
  std::optional<c10::Stream> stream = {};
  Lines lines = python_lines();
  bool in_backward_pass = is_in_backward_pass();

  // The rest is of a call. The plugin's own record of it, if it has one.
  Label label = {};
  // What has ended once the call has.
  Past past = {};
  // The first stream that has waited for it.
  std::optional<c10::Stream> waited_on = {};

  bool is_call() const { return kind == kCollective || kind == kTransfer; }
};

// A launch's use of one tensor.
struct Access {
  Region region;
  bool writes;
  // It uses only the elements at some indices.
  bool picks;
  c10::ScalarType dtype;
  std::shared_ptr<Launch> launch = {};
  Moment moment = {};
};

struct Race {
  Access earlier, later;
  // Set if the later one is of another tensor, which may have got the earlier one's memory.
  std::optional<c10::Stream> allocated_on = {};
  Lines freed_at = {};
};

// Each is called with no lock held, on the thread that made the mistake.
struct Listeners {
  std::function<void(const Race&)> race;
  // The process has allocated or pinned memory on a device other than its own.
  std::function<void(c10::DeviceIndex, bool pins, const Lines&)> other_device;
  // A non-blocking copy to the host, unless the listener already knows that one may be under way.
  std::function<void()> download;
};

Listeners& listeners();
// Nothing is recorded or reported outside these two. `own_device` is -1 if any will do.
void begin_watching(c10::DeviceIndex own_device, bool is_strict, bool guards_pages);
void end_watching();
bool has_used_own_device();
bool is_watching();
// Whether mistakes count that are harmless here and wrong on a cluster.
bool is_strict();
bool guards_pages();

// Each only once for the same lines.
void report(const Race& race);
void note_allocation(c10::DeviceIndex device, bool pins);
// `past` has the copy.
void note_download(const Past& past);
// Whether all are over, so that the listener will hear of the next.
bool forget_downloads();

// Those of `torch.Stream()`, which reports name by their lines.
void note_new_stream(c10::Stream stream);
std::optional<Lines> lines_that_made(c10::Stream stream);

}  // namespace sim
