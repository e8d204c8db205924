// Work that the device does behind the host's back, and the host's waits for it.
#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace sim {

using Clock = std::chrono::steady_clock;
enum class Kind { kKernel, kCommunication };
struct Task;
using Tasks = std::vector<std::shared_ptr<Task>>;

// Runs `body` on one of the device's threads once all of `after` are done. If it throws, the
// device is lost.
std::shared_ptr<Task> launch(Kind kind, c10::DeviceIndex device, const Tasks& after,
                             std::function<void()> body);

Tasks unfinished(Tasks tasks);
Tasks unfinished_on(c10::DeviceIndex device);
bool has_kernel(const Tasks& tasks);
size_t queued_kernels();
Clock::time_point finish_time(const Task& task);

// These block the host, with the GIL released, and raise if the device is lost.
void wait(const Tasks& tasks);
bool wait_for(const Tasks& tasks, Clock::duration patience);
// The threads in `wait` that only communication can free.
std::vector<unsigned long> blocked_threads();

// A lost device stays lost, as a CUDA context does after an assert (cudaErrorAssert).
void lose_device(const std::string& cause);
void check_not_lost();

}  // namespace sim
