// Which work is sure to end before which, as vector clocks. They change only as work is issued,
// never as it ends, so no verdict depends on timing.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/SmallVector.h>

#include <mutex>

namespace sim {

// A launch's place in a chain, in which each launch comes after the one before it. A stream takes
// over a chain that it comes after, so clocks stay short however many streams a program makes.
struct Moment {
  size_t chain;
  uint64_t tick;
};

// The launches that come before some point: for each chain, the last of them.
class Past {
 public:
  bool has(Moment moment) const {
    return moment.chain < ticks_.size() && ticks_[moment.chain] >= moment.tick;
  }
  bool has(const Past& other) const;
  void add(Moment moment);
  void add(const Past& other);

 private:
  c10::SmallVector<uint64_t, 6> ticks_;
};

// A stream, or a communicator.
struct Timeline {
  Past past;
  size_t chain = 0;
};

// Held for all that this folder keeps. Never take the GIL with it.
std::recursive_mutex& order_mutex();

// What the next launch on it comes after.
Past past_of(c10::Stream stream);
// Of all its streams and communicators.
Past past_of_device(c10::DeviceIndex device);
Past all_launches();
void order_after(c10::Stream stream, const Past& past);

// With the mutex held.
Timeline& timeline_of(c10::Stream stream);
Moment advance(Timeline& timeline, c10::DeviceIndex device);
// What the host has waited for. All later launches come after it. Threads share it.
const Past& known_to_host();
void add_to_host(const Past& past);

}  // namespace sim
