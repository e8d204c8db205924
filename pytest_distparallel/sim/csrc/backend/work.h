// The handle of a call, after WorkNCCL in ProcessGroupNCCL.cpp.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "../device/tasks.h"
#include "../races/findings.h"
#include "wire.h"

namespace simccl {

// A call on its way. One with no task has nothing left to do.
struct Progress {
  sim::Tasks tasks;
  // What has ended once it has, and its calls.
  sim::Past past;
  std::vector<std::shared_ptr<sim::Launch>> calls;
  // Set before the task ends, if the call was cut short and the device is still usable.
  std::shared_ptr<std::optional<Interruption>> interruption =
      std::make_shared<std::optional<Interruption>>();
};

class Work final : public c10d::Work {
 public:
  Work(Progress progress, c10::Device device, std::vector<at::Tensor> outputs, bool blocks_host)
      : progress_(std::move(progress)),
        device_(device),
        outputs_(std::move(outputs)),
        blocks_host_(blocks_host) {}

  bool isCompleted() override;
  bool isSuccess() const override { return !interruption(); }
  std::vector<at::Tensor> result() override { return outputs_; }
  // Only the current stream waits (WorkNCCL::synchronize).
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  // The host waits too for a barrier, in blocking mode, or if there is a timeout (WorkNCCL::wait).
  bool wait(std::chrono::milliseconds timeout) override;
  // Complete from the start, with an event that its users' streams wait for (`collective`).
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  // Complete once the call has run, with a WorkResult.
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;

 private:
  std::optional<Interruption> interruption() const;

  Progress progress_;
  c10::Device device_;
  std::vector<at::Tensor> outputs_;
  bool blocks_host_;
};

}  // namespace simccl
