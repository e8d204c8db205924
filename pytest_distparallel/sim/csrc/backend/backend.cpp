#include "backend.h"

#include <unistd.h>

#include "../device/context.h"
#include "../device/streams.h"

namespace simccl {
namespace {

thread_local int open_groups = 0;

// A machine and one of its devices. SIMCCL_HOSTID stands for NCCL_HOSTID (NCCL's misc/utils.cc).
size_t place_of(c10::Device device) {
  char name[256] = {};
  gethostname(name, sizeof(name) - 1);
  const char* given = std::getenv("SIMCCL_HOSTID");
  return std::hash<std::string>()(
      c10::str(given ? given : name, "/", sim::physical_index(device.index())));
}

}  // namespace

void check_inside_group(const std::function<void()>& check) {
  ++open_groups;
  check();
  --open_groups;
}

Simccl::Simccl(Wire wire, Connect connect)
    : Backend(wire->getRank(), wire->getSize()),
      wire_(std::move(wire)),
      connect_(std::move(connect)) {}

void Simccl::join_split() { wire_->barrier()->wait(); }

Wire Simccl::split(const Store& store, const std::vector<int>& ranks,
                   const c10::intrusive_ptr<Options>& options) {
  join_split();
  auto self = std::ranges::find(ranks, rank_);
  if (self == ranks.end()) return nullptr;
  Wire wire = connect_(store, self - ranks.begin(), ranks.size(), options->timeout);
  auto child = c10::make_intrusive<Simccl>(std::move(wire), connect_);
  child->setBoundDeviceId(getBoundDeviceId());
  return child;
}

void Simccl::startCoalescing() {
  ++open_groups;
  std::lock_guard lock(mutex_);
  batch_ = Call{{}, {}, {}, true};
}

Handle Simccl::endCoalescing() {
  --open_groups;
  std::unique_lock lock(mutex_);
  std::optional<Call> batch = std::exchange(batch_, std::nullopt);
  lock.unlock();
  bool is_empty = !batch || (batch->inputs.empty() && batch->outputs.empty());
  return is_empty ? nullptr : launch(std::move(*batch));
}

c10::Device Simccl::device_of(const Call& call) const {
  c10::Device device = (call.inputs.empty() ? call.outputs : call.inputs).at(0).device();
  for (auto* tensors : {&call.inputs, &call.outputs}) {
    for (auto& tensor : *tensors) {
      check_on_device(tensor);
      TORCH_CHECK_VALUE(tensor.device() == device, "Tensors must be on the same device");
    }
  }
  // initNCCLComm
  auto bound = getBoundDeviceId();
  TORCH_CHECK_WITH(DistBackendError, !bound || *bound == device,
                   "Attempt to perform collective on tensor not on device passed to "
                   "init_process_group: it is on ",
                   device, ", and the group on ", *bound);
  return device;
}

Handle Simccl::launch(Call call) {
  c10::Device device = device_of(call);
  c10::Stream stream = sim::current_stream(device.index());
  std::unique_lock lock(mutex_);
  if (batch_) {
    batch_->exchange.add(call.exchange);
    batch_->inputs.insert(batch_->inputs.end(), call.inputs.begin(), call.inputs.end());
    batch_->outputs.insert(batch_->outputs.end(), call.outputs.begin(), call.outputs.end());
    return nullptr;
  }
  sim::Tasks launched;
  if (open_groups > 0) {
    TORCH_WARN(
        "simccl: as on NCCL, this call never runs, since an earlier error left a batch open");
  } else {
    // A communicator runs its calls one after another. With a bound device the group has only one,
    // and without, each pair of ranks has another for its lone transfers (pointToPoint).
    sim::Tasks& last = last_[getBoundDeviceId() ? kWholeGroup : call.peer];
    // A call also starts after the work on the current stream (syncStream).
    sim::Tasks after = sim::pending_on(stream);
    after.insert(after.end(), last.begin(), last.end());
    auto run = [exchange = std::move(call.exchange), wire = wire_, place = place_of(device)] {
      exchange.run(*wire, place);
    };
    launched = last = {sim::launch(sim::Kind::kCommunication, device.index(), after, run)};
    ++launches_;
  }
  lock.unlock();
  auto work = c10::make_intrusive<Work>(launched, device, std::move(call.outputs), call.is_barrier);
  if (call.is_async) return work;
  // A synchronous call is only queued on the current stream, and has no handle (`collective`).
  work->wait(kNoTimeout);
  return nullptr;
}

}  // namespace simccl
