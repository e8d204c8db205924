#include "backend.h"

#include <unistd.h>

#include "../device/context.h"
#include "../device/streams.h"

namespace simccl {
namespace {

thread_local int open_groups = 0;

// A machine and one of its devices (NCCL's misc/utils.cc). XCCL does not look for duplicates.
size_t place_of(c10::Device device) {
  int index = sim::physical_index(device.index());
  if (is_xccl()) return 0;
  char name[256] = {};
  gethostname(name, sizeof(name) - 1);
  const char* given = std::getenv(sim::device_type == c10::kCUDA ? "NCCL_HOSTID" : "SIMCCL_HOSTID");
  return std::hash<std::string>()(c10::str(given ? given : name, "/", index));
}

// checkForNan, whose assert loses the device.
void check_for_nans(const std::vector<Message>& sends) {
  for (auto& message : sends) {
    TORCH_CHECK(!message.data.is_floating_point() || !message.data.isnan().any().item<bool>(),
                "device-side assert triggered: a NaN was about to be sent to rank ", message.peer);
  }
}

}  // namespace

void check_inside_group(const std::function<void()>& check) {
  if (is_rewritten()) return check();
  ++open_groups;
  check();
  --open_groups;
}

void Simccl::Call::add(const Call& other) {
  exchange.add(other.exchange);
  inputs.insert(inputs.end(), other.inputs.begin(), other.inputs.end());
  outputs.insert(outputs.end(), other.outputs.begin(), other.outputs.end());
  kept.insert(kept.end(), other.kept.begin(), other.kept.end());
  uses.insert(uses.end(), other.uses.begin(), other.uses.end());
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
  sim::Use use = sim::describe_call(sim::Launch::kTransfer, is_send ? tensors : Tensors(),
                                    is_send ? Tensors() : tensors, {});
  auto make_call = [=, this] {
    Call call = transfer_call(tensors, peer, is_send);
    call.uses = {use};
    return call;
  };
  std::unique_lock lock(mutex_);
  if (is_rewritten() && batch_) {
    batch_->transfers.push_back(make_call);
    // A placeholder that is finished from the start (CompletedWork).
    return c10::make_intrusive<Work>(Progress(), only(tensors).device(), tensors, false);
  }
  lock.unlock();
  return launch(make_call());
}

// guessDeviceId
c10::Device Simccl::likely_device() const {
  std::lock_guard lock(mutex_);
  c10::Device by_rank(sim::device_type, global_rank_ % sim::device_count());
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
  TORCH_CHECK_WITH(DistBackendError, is_xccl() || !bound || *bound == device,
                   "Attempt to perform collective on tensor not on device passed to "
                   "init_process_group: it is on ",
                   device, ", and the group on ", *bound);
  return device;
}

// Unless a bound device or a split has made it, a communicator is made in its first call, and the
// host waits there until all of its ranks have come (initNCCLComm).
void Simccl::connect_first(int communicator, c10::Device device) {
  {
    std::lock_guard lock(mutex_);
    if (!first_device_) first_device_ = device;
    if ((was_split_off_ && communicator == kWholeGroup) ||
        !communicators_.try_emplace(communicator).second)
      return;
  }
  bool is_pair = communicator != kWholeGroup;
  Buffers greetings(size_);
  for (int rank = 0; rank < size_; ++rank) {
    if (!is_pair || rank == communicator) greetings[rank] = at::empty({0}, at::kByte);
  }
  Exchange exchange = all_to_all(is_pair ? kPairing : "a first call", greetings, greetings);
  // The host is told of a failure here, so the device outlives it.
  auto failure = std::make_shared<std::optional<std::string>>();
  auto run = [exchange, failure, wire = wire_, place = place_of(device)] {
    try {
      exchange.run(*wire, place);
    } catch (const Interruption& interruption) {
      *failure = interruption.what();
      wire->is_aborted = true;
    }
  };
  try {
    sim::wait({sim::launch(sim::Kind::kCommunication, device.index(), {}, run)});
  } catch (const c10::Error& error) {
    *failure = error.what_without_backtrace();
  }
  TORCH_CHECK_WITH(DistBackendError, !*failure, **failure);
}

Progress Simccl::start(Exchange exchange, c10::Device device, const sim::Tasks& after) {
  Progress progress;
  if (refuses_nans_) exchange.before.push_back([sends = exchange.sends] { check_for_nans(sends); });
  // An extension lasts until this call has ended.
  bool ends_extension = std::exchange(extension_, {}).count() > 0 && watchdog_ != Watchdog::kNone;
  auto run = [exchange = std::move(exchange), place = place_of(device), wire = wire_,
              outcome = progress.interruption, error = error_, watchdog = watchdog_, ends_extension,
              usual = options_->timeout] {
    try {
      exchange.run(*wire, place);
      if (ends_extension) wire->timeout = usual;
    } catch (const Interruption& interruption) {
      if (interruption.cause != Interruption::kAborted) {
        *error = interruption.cause == Interruption::kTimeout ? c10d::ErrorType::TIMEOUT
                                                              : c10d::ErrorType::COMM_ERROR;
        // Losing the device stands for the end of the process, or for a hang that nothing ends.
        if (watchdog != Watchdog::kAbortsGroup) throw;
      }
      wire->is_aborted = true;
      *outcome = interruption;
    }
  };
  progress.tasks = {sim::launch(sim::Kind::kCommunication, device.index(), after, run)};
  return progress;
}

bool Simccl::hold_back(const Call& call) {
  std::lock_guard lock(mutex_);
  if (!batch_ || is_rewritten()) return false;
  batch_->held_back.add(call);
  return true;
}

// In a group of one, what is both input and output keeps its values.
sim::Use Simccl::use_of(const Call& call) const {
  bool is_harmless = size_ == 1 && !sim::is_strict();
  return sim::describe_call(sim::Launch::kCollective, call.inputs, call.outputs,
                            is_harmless ? call.inputs : call.kept);
}

Handle Simccl::launch(Call call) {
  c10::Device device = device_of(call);
  if (call.uses.empty()) call.uses = {use_of(call)};
  c10::Stream stream = sim::current_stream(device.index());
  TORCH_CHECK_WITH(DistBackendError, !wire_->is_aborted, library_label(),
                   " communicator was aborted on rank ", rank_);
  if (hold_back(call)) {
    connect_first(kWholeGroup, device);
    return nullptr;
  }
  // A communicator runs its calls one after another. With no bound device, the old backend gives
  // each pair of ranks another for its lone transfers (pointToPoint). XCCL always does.
  bool has_one = !is_xccl() && (getBoundDeviceId() || is_rewritten());
  int communicator = has_one ? kWholeGroup : call.peer;
  connect_first(communicator, device);
  std::unique_lock lock(mutex_);
  Progress launched;
  std::vector<sim::Race> races;
  if (open_groups > 0) {
    TORCH_WARN("simccl: as on ", library_label(),
               ", this call never runs, since an earlier error left a batch open");
  } else {
    auto& [last, order] = communicators_[communicator];
    // A call also starts after the work on the current stream (syncStream).
    sim::Tasks after = sim::pending_on(stream);
    after.insert(after.end(), last.begin(), last.end());
    launched = start(std::move(call.exchange), device, after);
    last = launched.tasks;
    launched.past = sim::note_calls(order, stream, call.uses, races);
    for (auto& use : call.uses) launched.calls.push_back(use.launch);
    if (batch_) batch_->launched = launched;
    ++launches_;
  }
  lock.unlock();
  if (!call.is_async) sim::note_wait(launched.calls, stream);
  for (auto& race : races) sim::report(race);
  auto work = c10::make_intrusive<Work>(launched, device, std::move(call.outputs),
                                        call.is_barrier || blocks_host_);
  if (call.is_async) return work;
  // A synchronous call is only queued on the current stream. On the old backend it has no handle.
  work->wait(kNoTimeout);
  return is_rewritten() ? work : nullptr;
}

}  // namespace simccl
