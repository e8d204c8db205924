// The handle of a call, after WorkNCCL in ProcessGroupNCCL.cpp.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "../device/tasks.h"

namespace simccl {

class Work final : public c10d::Work {
 public:
  Work(sim::Tasks tasks, c10::Device device, std::vector<at::Tensor> outputs, bool blocks_host)
      : tasks_(std::move(tasks)),
        device_(device),
        outputs_(std::move(outputs)),
        blocks_host_(blocks_host) {}

  bool isCompleted() override;
  bool isSuccess() const override { return true; }
  std::vector<at::Tensor> result() override { return outputs_; }
  // Only the current stream waits (WorkNCCL::synchronize).
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  // The host waits too for a barrier, or if there is a timeout (WorkNCCL::wait).
  bool wait(std::chrono::milliseconds timeout) override;
  // Complete from the start, with an event that its users' streams wait for (`collective`).
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  // Complete once the call has run, with a WorkResult.
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override;

 private:
  sim::Tasks tasks_;
  c10::Device device_;
  std::vector<at::Tensor> outputs_;
  bool blocks_host_;
};

}  // namespace simccl
