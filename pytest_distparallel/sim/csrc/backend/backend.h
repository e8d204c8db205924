// simccl: a c10d backend that keeps NCCL's rules. Names in comments are those of the functions in
// torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp that have the rule, or in c10d/nccl2 for the
// rewritten backend.
#pragma once

#include <torch/version.h>

#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "algorithms.h"
#include "release.h"
#include "rules.h"
#include "work.h"

namespace simccl {

using Handle = c10::intrusive_ptr<c10d::Work>;
using Wire = c10::intrusive_ptr<c10d::Backend>;
using Store = c10::intrusive_ptr<c10d::Store>;
// Makes a gloo backend from a store, a rank, a size and a timeout.
using Connect = std::function<Wire(const Store&, int, int, std::chrono::milliseconds)>;

// ncclGroupStart counts for each thread, and nothing is launched until the count is back at 0
// (NCCL's src/group.cc). ProcessGroupNCCL does not close a group when a check inside it raises.
// Its rewrite does.
void check_inside_group(const std::function<void()>& check);

// A class of our own, so that Python can copy it, as split_group does.
struct GroupOptions final : c10d::Backend::Options {
  explicit GroupOptions(std::chrono::milliseconds timeout) : Options("simccl", timeout) {}
};

class Simccl final : public c10d::Backend {
 public:
  Simccl(Wire wire, Connect connect, int global_rank);

  // backend.cpp: groups, and the order of their calls.
  const std::string getBackendName() const override {
    return is_rewritten() ? "simccl2" : "simccl";
  }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<GroupOptions>(wire_->getBackendOptions()->timeout);
  }
  void setTimeout(std::chrono::milliseconds timeout) override { wire_->setTimeout(timeout); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return launches_; }
  bool supportsSplitting() const override { return true; }
  Wire split(const Store& store, const std::vector<int>& ranks,
             const c10::intrusive_ptr<Options>& options) override;
  // Every rank of the parent takes part in a split, if only to stay out (performNocolorSplit).
  void join_split();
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
    // Set for a send or a receive.
    int peer = kWholeGroup;
    bool is_barrier = false;

    void add(const Call& other);
  };

  struct Batch {
    Call held_back{{}, {}, {}, true};
    // The rewritten backend looks at a batch's transfers only as it ends, and launches its
    // collectives at once.
    std::vector<std::function<Call()>> transfers;
    sim::Tasks launched;
  };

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

  Wire wire_;
  Connect connect_;
  int global_rank_;
  mutable std::mutex mutex_;
  std::optional<c10::Device> first_device_;
  // The last call of each communicator.
  std::map<int, sim::Tasks> last_;
  std::optional<Batch> batch_;
  uint64_t launches_ = 0;
};

}  // namespace simccl
