#include "work.h"

#include <c10/core/StreamGuard.h>

#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "../device/streams.h"

namespace simccl {

bool Work::isCompleted() { return sim::wait_for(tasks_, {}); }

void Work::synchronize() {
  sim::make_wait(sim::current_stream(device_.index()), tasks_);
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
  }
}

bool Work::wait(std::chrono::milliseconds timeout) {
  synchronize();
  if (timeout != kNoTimeout) {
    TORCH_CHECK_WITH(DistBackendError, sim::wait_for(tasks_, timeout), "simccl: the work ran for ",
                     timeout.count(), " milliseconds before timing out");
  } else if (blocks_host_) {
    sim::synchronize(sim::current_stream(device_.index()));
  }
  return true;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  c10::Stream stream = sim::new_stream(device_.index());
  sim::make_wait(stream, tasks_);
  c10::StreamGuard guard(stream);
  auto future =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_});
  future->markCompleted(outputs_);
  return future;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFutureResult() {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  auto watch = [future, tasks = tasks_] {
    auto result = c10d::WorkResult::SUCCESS;
    try {
      // A wait with no end would count as one of the host's.
      while (!sim::wait_for(tasks, std::chrono::hours(1))) {
      }
    } catch (const c10::Error&) {
      result = c10d::WorkResult::COMM_ERROR;
    }
    future->markCompleted(static_cast<int64_t>(result));
  };
  // On a thread of its own, as on the watchdog's, so that a callback may wait for the device.
  sim::unfinished(tasks_).empty() ? watch() : std::thread(watch).detach();
  return future;
}

}  // namespace simccl
