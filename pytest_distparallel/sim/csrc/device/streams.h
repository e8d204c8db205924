// A stream is the set of tasks that the next work on it must wait for. An event is a copy of it.
#pragma once

#include <c10/core/Stream.h>

#include "tasks.h"

namespace sim {

void register_guard();

c10::Stream current_stream(c10::DeviceIndex device);
c10::Stream new_stream(c10::DeviceIndex device);

Tasks pending_on(c10::Stream stream);
// Returns at once, as cudaStreamWaitEvent does.
void make_wait(c10::Stream stream, const Tasks& tasks);
void synchronize(c10::Stream stream);

// Whether a kernel can run now, on the calling thread. If not, it has to be queued.
bool catch_up(c10::Stream stream);
void queue_kernel(c10::Stream stream, std::function<void()> kernel);

}  // namespace sim
