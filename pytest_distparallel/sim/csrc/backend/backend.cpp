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
  if (is_rewritten()) return check();
  ++open_groups;
  check();
  --open_groups;
}

Simccl::Simccl(Wire wire, Connect connect, int global_rank)
    : Backend(wire->getRank(), wire->getSize()),
      wire_(std::move(wire)),
      connect_(std::move(connect)),
      global_rank_(global_rank) {}

void Simccl::join_split() { wire_->barrier()->wait(); }

Wire Simccl::split(const Store& store, const std::vector<int>& ranks,
                   const c10::intrusive_ptr<Options>& options) {
  join_split();
  auto self = std::ranges::find(ranks, rank_);
  if (self == ranks.end()) return nullptr;
  Wire wire = connect_(store, self - ranks.begin(), ranks.size(), options->timeout);
  auto child = c10::make_intrusive<Simccl>(std::move(wire), connect_, global_rank_);
  child->setBoundDeviceId(getBoundDeviceId());
  return child;
}

void Simccl::Call::add(const Call& other) {
  exchange.add(other.exchange);
  inputs.insert(inputs.end(), other.inputs.begin(), other.inputs.end());
  outputs.insert(outputs.end(), other.outputs.begin(), other.outputs.end());
}

void Simccl::startCoalescing() {
  std::lock_guard lock(mutex_);
  TORCH_CHECK(!(is_rewritten() && batch_),
              "startCoalescing called while a batch is already active");
  open_groups += !is_rewritten();
  batch_ = Batch();
}

Handle Simccl::endCoalescing() {
  open_groups -= !is_rewritten();
  std::unique_lock lock(mutex_);
  Batch batch = std::exchange(batch_, std::nullopt).value_or(Batch());
  lock.unlock();
  Call& call = batch.held_back;
  for (auto& transfer : batch.transfers) call.add(transfer());
  // It runs after whatever the batch has launched, on the same communicator.
  if (!call.inputs.empty() || !call.outputs.empty()) return launch(std::move(call));
  if (!is_rewritten()) return nullptr;
  return c10::make_intrusive<Work>(batch.launched, likely_device(), Tensors(), false);
}

Handle Simccl::transfer(Tensors& tensors, int peer, bool is_send) {
  std::unique_lock lock(mutex_);
  if (is_rewritten() && batch_) {
    batch_->transfers.push_back([=, this] { return transfer_call(tensors, peer, is_send); });
    // A placeholder that is finished from the start (CompletedWork).
    return c10::make_intrusive<Work>(sim::Tasks(), only(tensors).device(), tensors, false);
  }
  lock.unlock();
  return launch(transfer_call(tensors, peer, is_send));
}

// guessDeviceId
c10::Device Simccl::likely_device() const {
  std::lock_guard lock(mutex_);
  c10::Device by_rank(sim::kDeviceType, global_rank_ % sim::device_count());
  return getBoundDeviceId().value_or(first_device_.value_or(by_rank));
}

c10::Device Simccl::device_of(const Call& call) const {
  c10::Device device = (call.inputs.empty() ? call.outputs : call.inputs).at(0).device();
  for (auto* tensors : {&call.inputs, &call.outputs}) {
    for (auto& tensor : *tensors) {
      check_on_device(tensor);
      TORCH_CHECK_VALUE(tensor.device() == device, "Tensors must be on the same device");
    }
  }
  auto bound = getBoundDeviceId();
  if (is_rewritten()) {
    // checkTensorDevice. A group has one communicator, and so one device.
    std::lock_guard lock(mutex_);
    c10::Device own = bound.value_or(first_device_.value_or(device));
    TORCH_CHECK(own == device, "Expected tensor on ", own, " but found tensor on ", device);
  }
  // initNCCLComm
  TORCH_CHECK_WITH(DistBackendError, !bound || *bound == device,
                   "Attempt to perform collective on tensor not on device passed to "
                   "init_process_group: it is on ",
                   device, ", and the group on ", *bound);
  return device;
}

// With no bound device, a communicator is made in its first call, and the host waits there until
// all of its ranks have come (initNCCLComm).
void Simccl::connect_first(int communicator, c10::Device device) {
  {
    std::lock_guard lock(mutex_);
    if (!first_device_) first_device_ = device;
    if (getBoundDeviceId() || !last_.try_emplace(communicator).second) return;
  }
  bool is_pair = communicator != kWholeGroup;
  Buffers greetings(size_);
  for (int rank = 0; rank < size_; ++rank) {
    if (!is_pair || rank == communicator) greetings[rank] = at::empty({0}, at::kByte);
  }
  Exchange exchange = all_to_all(is_pair ? kPairing : "a first call", greetings, greetings);
  auto run = [exchange, wire = wire_, place = place_of(device)] { exchange.run(*wire, place); };
  try {
    sim::wait({sim::launch(sim::Kind::kCommunication, device.index(), {}, run)});
  } catch (const c10::Error& error) {
    C10_THROW_ERROR(DistBackendError, error.what_without_backtrace());
  }
}

bool Simccl::hold_back(const Call& call) {
  std::lock_guard lock(mutex_);
  if (!batch_ || is_rewritten()) return false;
  batch_->held_back.add(call);
  return true;
}

Handle Simccl::launch(Call call) {
  c10::Device device = device_of(call);
  c10::Stream stream = sim::current_stream(device.index());
  if (hold_back(call)) {
    connect_first(kWholeGroup, device);
    return nullptr;
  }
  // A communicator runs its calls one after another. With no bound device, the old backend gives
  // each pair of ranks another for its lone transfers (pointToPoint).
  int communicator = getBoundDeviceId() || is_rewritten() ? kWholeGroup : call.peer;
  connect_first(communicator, device);
  std::unique_lock lock(mutex_);
  sim::Tasks launched;
  if (open_groups > 0) {
    TORCH_WARN(
        "simccl: as on NCCL, this call never runs, since an earlier error left a batch open");
  } else {
    sim::Tasks& last = last_[communicator];
    // A call also starts after the work on the current stream (syncStream).
    sim::Tasks after = sim::pending_on(stream);
    after.insert(after.end(), last.begin(), last.end());
    auto run = [exchange = std::move(call.exchange), wire = wire_, place = place_of(device)] {
      exchange.run(*wire, place);
    };
    launched = last = {sim::launch(sim::Kind::kCommunication, device.index(), after, run)};
    if (batch_) batch_->launched = launched;
    ++launches_;
  }
  lock.unlock();
  auto work = c10::make_intrusive<Work>(launched, device, std::move(call.outputs), call.is_barrier);
  if (call.is_async) return work;
  // A synchronous call is only queued on the current stream. On the old backend it has no handle.
  work->wait(kNoTimeout);
  return is_rewritten() ? work : nullptr;
}

}  // namespace simccl
