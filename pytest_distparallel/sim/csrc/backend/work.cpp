#include "work.h"

#include <c10/core/StreamGuard.h>

#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "../device/streams.h"
#include "../races/launches.h"

namespace simccl {
namespace {

bool ends_within(const Progress& progress, sim::Clock::duration patience) {
  bool has_ended = sim::wait_for(progress.tasks, patience);
  if (has_ended) sim::note_host_wait(progress.past);
  return has_ended;
}

}  // namespace

bool Work::isCompleted() { return ends_within(progress_, {}); }

std::optional<Interruption> Work::interruption() const {
  return sim::unfinished(progress_.tasks).empty() ? *progress_.interruption : std::nullopt;
}

void Work::synchronize() {
  c10::Stream stream = sim::current_stream(device_.index());
  sim::make_wait(stream, progress_.tasks, progress_.past);
  sim::note_wait(progress_.calls, stream);
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
  }
}

bool Work::wait(std::chrono::milliseconds timeout) {
  synchronize();
  if (timeout != kNoTimeout) {
    TORCH_CHECK_WITH(DistBackendError, ends_within(progress_, timeout), "simccl: the work ran for ",
                     timeout.count(), " milliseconds before timing out");
  } else if (blocks_host_) {
    sim::synchronize(sim::current_stream(device_.index()));
  }
  // As on NCCL, a wait that does not block tells nothing of how the call ends.
  if (auto cause = timeout != kNoTimeout || blocks_host_ ? interruption() : std::nullopt) {
    C10_THROW_ERROR(DistBackendError, cause->what());
  }
  return true;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  c10::Stream stream = sim::new_stream(device_.index());
  sim::make_wait(stream, progress_.tasks, progress_.past);
  c10::StreamGuard guard(stream);
  auto future =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_});
  future->markCompleted(outputs_);
  return future;
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFutureResult() {
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  auto watch = [future, progress = progress_] {
    auto result = c10d::WorkResult::SUCCESS;
    try {
      // A wait with no end would count as one of the host's.
      while (!ends_within(progress, std::chrono::hours(1))) {
      }
      if (auto& cause = *progress.interruption) {
        result = cause->cause == Interruption::kTimeout ? c10d::WorkResult::TIMEOUT
                                                        : c10d::WorkResult::COMM_ERROR;
      }
    } catch (const c10::Error&) {
      result = c10d::WorkResult::COMM_ERROR;
    }
    future->markCompleted(static_cast<int64_t>(result));
  };
  // On a thread of its own, as on the watchdog's, so that a callback may wait for the device.
  sim::unfinished(progress_.tasks).empty() ? watch() : std::thread(watch).detach();
  return future;
}

}  // namespace simccl
