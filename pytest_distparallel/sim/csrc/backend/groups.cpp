// Making, splitting and ending groups.
#include <ATen/ops/from_blob.h>

#include <torch/csrc/distributed/c10d/Utils.hpp>

#include "../device/memory.h"
#include "backend.h"

namespace simccl {
namespace {

bool is_turned_on(const char* setting) {
  return c10d::getCvarBool({c10::str("TORCH_", library_label(), "_", setting)}, false);
}

}  // namespace

Simccl::Simccl(int rank, int size, int global_rank, const GroupOptions& options)
    : Backend(rank, size),
      wire_(std::make_shared<Wire>(rank, size, options.timeout)),
      options_(c10::make_intrusive<GroupOptions>(options)),
      global_rank_(global_rank),
      blocks_host_(is_turned_on("BLOCKING_WAIT")),
      refuses_nans_(is_turned_on("NAN_CHECK")) {
  // A child that kept its parent would keep the parent's store, and so its port.
  options_->split_from.reset();
  // 0 is NoHandling and 2 CleanUpOnly. The others end the process (ErrorHandlingMode).
  int handling = c10d::getCvarInt({"TORCH_NCCL_ASYNC_ERROR_HANDLING"}, 3);
  watchdog_ = is_xccl()                       ? Watchdog::kNone
              : blocks_host_ || handling == 2 ? Watchdog::kAbortsGroup
              : handling == 0                 ? Watchdog::kNone
                                              : Watchdog::kEndsDevice;
  apply_timeout();
}

c10::intrusive_ptr<Simccl> Simccl::make(const Store& store, int rank, int size,
                                        const GroupOptions& options) {
  auto& members = options.global_ranks_in_group;
  if (options.split_from) {
    return options.split_from->split_off({members.begin(), members.end()}, options);
  }
  int global_rank = members.empty() ? rank : members.at(rank);
  auto backend = c10::make_intrusive<Simccl>(rank, size, global_rank, options);
  backend->wire_->announce_in(store);
  return backend;
}

void Simccl::eagerConnectSingleDevice(at::Device device) {
  if (!is_xccl()) connect_first(kWholeGroup, device);
}

bool Simccl::is_connected() const {
  std::lock_guard lock(mutex_);
  return was_split_off_ || !communicators_.empty();
}

// On the calling thread, and beside whatever the group has queued.
std::vector<Mailbox> Simccl::exchange_mailboxes(const Mailbox& own) {
  std::vector<Mailbox> all(size_);
  auto bytes_of = [](const Mailbox& mailbox) {
    return at::from_blob(const_cast<Mailbox*>(&mailbox), {sizeof(Mailbox)}, at::kByte);
  };
  sim::BareOperators bare;
  Buffers outputs;
  std::ranges::transform(all, std::back_inserter(outputs), bytes_of);
  try {
    all_to_all(kSplitting, Buffers(size_, bytes_of(own)), outputs).run(*wire_, 0);
  } catch (const Interruption& interruption) {
    C10_THROW_ERROR(DistBackendError, interruption.what());
  }
  return all;
}

c10::intrusive_ptr<Simccl> Simccl::split_off(const std::vector<int>& ranks,
                                             const GroupOptions& options) {
  auto self = std::ranges::find(ranks, rank_);
  if (self == ranks.end()) {
    stay_out_of_split();
    return nullptr;
  }
  auto child =
      c10::make_intrusive<Simccl>(self - ranks.begin(), ranks.size(), global_rank_, options);
  std::vector<Mailbox> all = exchange_mailboxes(child->wire_->mailbox());
  for (size_t i = 0; i < ranks.size(); ++i) {
    TORCH_CHECK_WITH(DistBackendError, all.at(ranks[i]).number != 0, "simccl: rank ", ranks[i],
                     " stayed out of a split of which this rank takes it for a member; all ranks "
                     "must make the same groups in the same order");
    child->wire_->introduce(i, all[ranks[i]]);
  }
  child->was_split_off_ = true;
  child->setBoundDeviceId(getBoundDeviceId());
  return child;
}

c10::intrusive_ptr<c10d::Backend> Simccl::split(const Store&, const std::vector<int>& ranks,
                                                const c10::intrusive_ptr<Options>& options) {
  auto* own = dynamic_cast<GroupOptions*>(options.get());
  GroupOptions chosen = own ? *own : *options_;
  chosen.timeout = options->timeout;
  return split_off(ranks, chosen);
}

void Simccl::apply_timeout() {
  bool has_limit = watchdog_ != Watchdog::kNone;
  wire_->timeout = has_limit ? options_->timeout + extension_ : std::chrono::milliseconds::max();
}

void Simccl::setTimeout(std::chrono::milliseconds timeout) {
  std::lock_guard lock(mutex_);
  options_->timeout = timeout;
  apply_timeout();
}

void Simccl::extend_timeout(std::chrono::milliseconds more) {
  std::lock_guard lock(mutex_);
  extension_ += more;
  apply_timeout();
}

// Calls that are under way end with their outputs unwritten. XCCL's abort does nothing.
void Simccl::abort() {
  if (!is_xccl()) wire_->is_aborted = true;
}

}  // namespace simccl
