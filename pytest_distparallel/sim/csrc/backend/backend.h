// simccl: a c10d backend that keeps NCCL's rules. Names in comments are those of the functions in
// torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp that have the rule, or in c10d/nccl2 for the
// rewritten backend.
#pragma once

#include <torch/version.h>

#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "../races/launches.h"
#include "algorithms.h"
#include "release.h"
#include "rules.h"
#include "work.h"

namespace simccl {

using Handle = c10::intrusive_ptr<c10d::Work>;

// ncclGroupStart counts for each thread, and nothing is launched until the count is back at 0
// (NCCL's src/group.cc). ProcessGroupNCCL does not close a group when a check inside it raises.
// Its rewrite does.
void check_inside_group(const std::function<void()>& check);

class Simccl;

// ncclConfig_t. It changes only a real communicator's speed, so it is just kept.
struct Tuning {
  int blocking = INT_MIN, cga_cluster_size = INT_MIN, min_ctas = INT_MIN, max_ctas = INT_MIN;
  std::optional<std::string> net_name;
};

struct GroupOptions final : c10d::Backend::Options {
  explicit GroupOptions(bool high_priority = false)
      : Options(backend_name(), std::chrono::minutes(10)), is_high_priority_stream(high_priority) {}

  bool is_high_priority_stream;
  Tuning config;
  // The default group's backend, if that is bound to a device.
  c10::intrusive_ptr<Simccl> split_from;
};

class Simccl final : public c10d::Backend {
 public:
  Simccl(int rank, int size, int global_rank, const GroupOptions& options);

  // groups.cpp: making, splitting and ending groups.
  static c10::intrusive_ptr<Simccl> make(const Store& store, int rank, int size,
                                         const GroupOptions& options);
  const std::string getBackendName() const override { return backend_name(); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  uint64_t uid() const { return wire_->mailbox().number; }
  void eagerConnectSingleDevice(at::Device device) override;
  bool is_connected() const;
  bool supportsSplitting() const override { return !is_xccl(); }
  c10::intrusive_ptr<c10d::Backend> split(const Store& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  // Every rank of the parent takes part in a split, if only to stay out (performNocolorSplit).
  void stay_out_of_split() { exchange_mailboxes({}); }
  void setTimeout(std::chrono::milliseconds timeout) override;
  // Until the next call has ended (addEphemeralTimeout).
  void extend_timeout(std::chrono::milliseconds more);
  void abort() override;
  c10d::ErrorType getError() override { return *error_; }

  // backend.cpp: the order of a group's calls.
  void setSequenceNumberForGroup() override {}
  void enableCollectivesTiming() override { sim::refuse("the timing of collectives"); }
  uint64_t getSequenceNumberForGroup() override { return launches_; }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override;
  Handle endCoalescing() override;

  // collectives.cpp
  Handle barrier(const c10d::BarrierOptions&) override;
  Handle broadcast(Tensors&, const c10d::BroadcastOptions&) override;
  Handle allreduce(Tensors&, const c10d::AllreduceOptions&) override;
  Handle allreduce_coalesced(Tensors&, const c10d::AllreduceCoalescedOptions&) override;
  Handle reduce(Tensors&, const c10d::ReduceOptions&) override;
  Handle allgather(std::vector<Tensors>&, Tensors&, const c10d::AllgatherOptions&) override;
  Handle allgather_coalesced(std::vector<Tensors>&, Tensors&,
                             const c10d::AllgatherOptions&) override;
  Handle _allgather_base(at::Tensor&, at::Tensor&, const c10d::AllgatherOptions&) override;
  Handle allgather_into_tensor_coalesced(Tensors&, Tensors&,
                                         const c10d::AllgatherOptions&) override;
  Handle reduce_scatter(Tensors&, std::vector<Tensors>&,
                        const c10d::ReduceScatterOptions&) override;
  Handle _reduce_scatter_base(at::Tensor&, at::Tensor&, const c10d::ReduceScatterOptions&) override;
  Handle reduce_scatter_tensor_coalesced(Tensors&, Tensors&,
                                         const c10d::ReduceScatterOptions&) override;
  Handle gather(std::vector<Tensors>&, Tensors&, const c10d::GatherOptions&) override;
#if TORCH_VERSION_MINOR >= 14
  Handle gather_single(at::Tensor&, at::Tensor&, const c10d::GatherOptions&) override;
#endif
  Handle scatter(Tensors&, std::vector<Tensors>&, const c10d::ScatterOptions&) override;
  Handle alltoall(Tensors&, Tensors&, const c10d::AllToAllOptions&) override;
  Handle alltoall_base(at::Tensor&, at::Tensor&, std::vector<int64_t>&, std::vector<int64_t>&,
                       const c10d::AllToAllOptions&) override;
  // Both ignore the tag. As in NCCL, there is no receive from any source.
  Handle send(Tensors& tensors, int peer, int) override { return transfer(tensors, peer, true); }
  Handle recv(Tensors& tensors, int peer, int) override { return transfer(tensors, peer, false); }

 private:
  static constexpr int kWholeGroup = -1;

  struct Call {
    Exchange exchange;
    Tensors inputs, outputs;
    bool is_async;
    // Inputs that stay as they are, even where they are outputs too.
    Tensors kept = {};
    // Set for a send or a receive.
    int peer = kWholeGroup;
    bool is_barrier = false;
    // What it does to memory, with an entry for each call of a batch.
    std::vector<sim::Use> uses = {};

    void add(const Call& other);
  };

  struct Batch {
    Call held_back{{}, {}, {}, true};
    // The rewritten backend looks at a batch's transfers only as it ends, and launches its
    // collectives at once.
    std::vector<std::function<Call()>> transfers;
    Progress launched;
  };

  // What a timeout or a dead peer leads to, by TORCH_NCCL_ASYNC_ERROR_HANDLING.
  enum class Watchdog { kNone, kAbortsGroup, kEndsDevice };

  c10::intrusive_ptr<Simccl> split_off(const std::vector<int>& ranks, const GroupOptions& options);
  std::vector<Mailbox> exchange_mailboxes(const Mailbox& own);
  void apply_timeout();
  Progress start(Exchange exchange, c10::Device device, const sim::Tasks& after);
  sim::Use use_of(const Call& call) const;
  Handle launch(Call call);
  bool hold_back(const Call& call);
  c10::Device device_of(const Call& call) const;
  c10::Device likely_device() const;
  void connect_first(int communicator, c10::Device device);
  Exchange gather_list(const Tensors& outputs, const at::Tensor& input) const;
  Call transfer_call(const Tensors& tensors, int peer, bool is_send) const;
  Handle transfer(Tensors& tensors, int peer, bool is_send);
  // One buffer for each rank: the same for all, for one alone, or equal parts of a whole.
  Buffers for_all(const at::Tensor& tensor) const;
  Buffers for_one(int64_t rank, const at::Tensor& tensor) const;
  Buffers parts_of(const at::Tensor& whole) const;

  std::shared_ptr<Wire> wire_;
  c10::intrusive_ptr<GroupOptions> options_;
  int global_rank_;
  // TORCH_NCCL_BLOCKING_WAIT
  bool blocks_host_;
  // TORCH_NCCL_NAN_CHECK
  bool refuses_nans_;
  Watchdog watchdog_;
  std::shared_ptr<std::atomic<c10d::ErrorType>> error_ =
      std::make_shared<std::atomic<c10d::ErrorType>>(c10d::ErrorType::SUCCESS);
  bool was_split_off_ = false;
  std::chrono::milliseconds extension_{0};
  mutable std::mutex mutex_;
  std::optional<c10::Device> first_device_;
  struct Communicator {
    sim::Tasks last_call;
    sim::Timeline order;
  };
  std::map<int, Communicator> communicators_;
  std::optional<Batch> batch_;
  uint64_t launches_ = 0;
};

}  // namespace simccl
