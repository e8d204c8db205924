#include "c10d.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "../device/identity.h"
#include "../device/streams.h"
#include "../races/launches.h"

namespace gloo {
class Context;
}

namespace c10d {

// From ProcessGroupGlooDetail.hpp, which needs headers of gloo that torch does not ship.
using AllreduceCreators = c10::Registry<c10::DeviceType, c10::intrusive_ptr<Work>,
                                        std::shared_ptr<gloo::Context>, std::vector<at::Tensor>&,
                                        ReduceOp, uint32_t, uint64_t, std::chrono::milliseconds>;
AllreduceCreators* GlooAllreduceRegistry();

}  // namespace c10d

namespace simccl {
namespace {

// DDP's logger asserts that the device has a timer.
struct NoTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

// gloo stages its other collectives on the host by itself. Ours is the host's memory already.
c10::intrusive_ptr<c10d::Work> gloo_allreduce(std::shared_ptr<gloo::Context> context,
                                              std::vector<at::Tensor>& tensors, c10d::ReduceOp op,
                                              uint32_t tag, uint64_t number,
                                              std::chrono::milliseconds timeout) {
  c10::Stream stream = sim::current_stream(tensors.at(0).device().index());
  sim::Touches touches;
  for (auto& tensor : tensors) sim::add_touch(touches, tensor, true);
  sim::note_kernel(stream, "all_reduce", touches);
  sim::synchronize(stream);
  return c10d::GlooAllreduceRegistry()->Create(c10::kCPU, context, tensors, op, tag, number,
                                               timeout);
}

c10::IValue& group_in(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  return torch::jit::peek(*stack, *schema.argumentIndexWithName("process_group"),
                          schema.arguments().size());
}

// The kernel for any device only finds the group's backend for that device, and calls it.
void call_backend(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& group = group_in(op, stack);
  auto backend = group.toCustomClass<c10d::ProcessGroup>()->getBackend(sim::device_type);
  auto proxy =
      c10::make_intrusive<c10d::ProcessGroup>(nullptr, backend->getRank(), backend->getSize());
  proxy->setBoundDeviceId(backend->getBoundDeviceId());
  proxy->setBackend(c10::kPrivateUse1, c10d::ProcessGroup::CUSTOM, backend);
  group = proxy;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), stack);
}

// gloo hands the tensor's address to a socket. That would work here, and cannot on a GPU.
void transfer(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto group = group_in(op, stack).toCustomClass<c10d::ProcessGroup>();
  TORCH_CHECK(group->getBackend(sim::device_type)->getBackendName() != "gloo",
              "gloo cannot send or receive a tensor on a GPU, where this fails with 'Bad address' "
              "or crashes; move it to the CPU, or use an nccl group");
  call_backend(op, stack);
}

}  // namespace

void complete_c10d() {
  using torch::CppFunction;
  c10d::TimerRegistry()->Register(
      sim::device_type, [](c10::Device) { return std::make_unique<NoTimer>(); },
      c10::REGISTRY_PREFERRED);
  sim::Overriding quietly;
  auto& library = sim::library_for(sim::dispatch_key(), "c10d");
  if (sim::device_type == c10::kCUDA) {
    c10d::GlooAllreduceRegistry()->Register(c10::kCUDA, gloo_allreduce, c10::REGISTRY_PREFERRED);
    for (const char* name : {"send", "recv_", "recv_any_source_"}) {
      library.impl(name, CppFunction::makeFromBoxedFunction<&transfer>());
    }
    return;
  }
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
      library.impl(c10::toString(name).c_str(),
                   CppFunction::makeFromBoxedFunction<&call_backend>());
    }
  }
}

}  // namespace simccl
