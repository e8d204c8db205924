// A stream is the set of tasks that the next work on it must wait for, and the order that it
// promises (races/order.h). An event is a copy of both.
#pragma once

#include <c10/core/Stream.h>

#include "../races/order.h"
#include "tasks.h"

namespace sim {

void register_guard();

c10::Stream current_stream(c10::DeviceIndex device);
c10::Stream new_stream(c10::DeviceIndex device);

Tasks pending_on(c10::Stream stream);
// Returns at once, as cudaStreamWaitEvent does.
void make_wait(c10::Stream stream, const Tasks& tasks, const Past& past);
// Where a GPU's host waits too, so that the program may rely on it.
void synchronize(c10::Stream stream);
void synchronize_device(c10::DeviceIndex device);
// Where only the simulation has to wait. It orders nothing for the program.
void drain(c10::Stream stream);

// Whether a kernel can run now, on the calling thread. If not, it has to be queued.
bool catch_up(c10::Stream stream);
void queue_kernel(c10::Stream stream, std::function<void()> kernel);

}  // namespace sim
