#include "pinned.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <map>

#include "../device/arguments.h"
#include "../device/context.h"
#include "guard_pages.h"

namespace sim {
namespace {

// numpy and C code write memory unseen, so a source is compared when the host has waited.
struct Upload {
  Access access;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  size_t checksum;
};

struct Block {
  History history;
  std::vector<Upload> uploads;
  std::optional<Access> last_download;
};

// Only those with a copy under way, by their addresses.
auto& busy_blocks = *new std::map<const void*, Block>;
std::optional<at::CallbackHandle> observer;

const void* block_of(const void* address) {
  auto block = pinned_block(address);
  return block ? block->start : nullptr;
}

const void* block_of(const Region& region) {
  return block_of(reinterpret_cast<const void*>(region.start));
}

Block* busy_block(const Region& region) {
  auto found = busy_blocks.find(block_of(region));
  return found == busy_blocks.end() ? nullptr : &found->second;
}

void stop_comparing(Block& block, const Region& written) {
  std::erase_if(block.uploads,
                [&](auto& upload) { return upload.access.region.overlaps(written); });
}

std::optional<Race> race_on_host(std::string_view action, const Touches& touches) {
  std::optional<Race> race;
  {
    std::lock_guard lock(order_mutex());
    for (const Touch& touch : touches) {
      Block* block = busy_block(touch.region);
      if (!block) continue;
      Access access{touch.region, touch.writes, touch.picks, touch.dtype};
      auto found = block->history.race_with(access, {});
      if (found && touch.writes) stop_comparing(*block, touch.region);
      if (!race) race = found;
    }
  }
  if (race) {
    race->later.launch = std::make_shared<Launch>(Launch{Launch::kHost, std::string(action)});
  }
  return race;
}

bool is_in_busy_block(const at::Tensor& tensor) {
  if (tensor.key_set().has(c10::DispatchKey::Python) || !tensor.has_storage()) return false;
  auto& memory = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (!memory.device().is_cpu()) return false;
  std::lock_guard lock(order_mutex());
  return busy_blocks.contains(block_of(memory.get()));
}

// Any other operator makes a view, or calls those that do the work.
bool uses_elements(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  bool has_kernel = op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
  return schema.name() == "aten::copy_" ||
         (has_kernel && !makes_a_view(schema) && !op.hasTag(at::Tag::inplace_view) &&
          schema.name() != "aten::is_set_to");
}

// The CPU's operators pass no kernel of ours. A dispatch key would hold for one thread only, and
// make torch.compile compile again.
std::unique_ptr<at::ObserverContext> observe_operator(const at::RecordFunction& call) {
  if (BareOperators::is_active() || !is_watching()) return nullptr;
  bool is_busy = false;
  for (const c10::IValue& value : call.inputs()) {
    for (auto& tensor : tensors_in(value)) {
      // The device sees those itself.
      if (tensor.key_set().has(dispatch_key())) return nullptr;
      is_busy |= is_in_busy_block(tensor);
    }
  }
  auto name = is_busy ? call.operator_name() : std::nullopt;
  auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (op && uses_elements(*op)) {
    auto inputs = call.inputs();
    size_t count = op->schema().arguments().size();
    c10::ArrayRef<c10::IValue> arguments(inputs.data() + inputs.size() - count, count);
    note_host_use(name->name, touches_of(op->schema(), arguments));
  }
  return nullptr;
}

void observe_while_busy() {
  if (busy_blocks.empty() && observer) {
    at::removeCallback(*std::exchange(observer, std::nullopt));
  } else if (!busy_blocks.empty() && !observer) {
    observer = at::addGlobalCallback(at::RecordFunctionCallback(observe_operator)
                                         .needsInputs(true)
                                         .scopes({at::RecordScope::FUNCTION}));
  }
}

bool has_changed(const Upload& upload) {
  auto storage = upload.storage.lock();
  return storage &&
         Region::of_bytes(storage->data(), storage->nbytes()).contains(upload.access.region) &&
         upload.access.region.checksum() != upload.checksum;
}

}  // namespace

void note_host_use(std::string_view action, const Touches& touches) {
  if (!is_watching() || touches.empty()) return;
  auto race = race_on_host(action, touches);
  if (!race) return;
  for (auto& touch : touches) unguard(touch.region);
  report(*race);
}

std::optional<Race> race_in_reading(std::string_view action, const at::Tensor& tensor) {
  if (!is_watching() || !is_in_busy_block(tensor)) return std::nullopt;
  Touches touches;
  add_touch(touches, tensor, false);
  // Saving a view writes its whole storage, perhaps by a system call.
  if (action != "numpy")
    unguard(Region::of_bytes(tensor.storage().data(), tensor.storage().nbytes()));
  return race_on_host(action, touches);
}

void open_for_copy(const at::Tensor& on_host) {
  if (on_host.numel() > 0 && is_in_busy_block(on_host)) unguard(Region::of(on_host));
}

void guard_download(const at::Tensor& target) {
  std::lock_guard lock(order_mutex());
  Block* block = busy_block(Region::of(target));
  if (block && block->last_download) guard(*std::exchange(block->last_download, std::nullopt));
}

void forget_pinned(const PinnedBlock& block) {
  unguard(Region::of_bytes(block.start, block.bytes));
  if (is_in_bad_fork()) return;
  std::lock_guard lock(order_mutex());
  busy_blocks.erase(block.start);
  observe_while_busy();
}

History* pinned_history(const Region& region) {
  const void* block = block_of(region);
  if (!block) return nullptr;
  History* history = &busy_blocks[block].history;
  observe_while_busy();
  return history;
}

void note_pinned_copy(const History& history, const Access& access, const c10::Storage& storage) {
  Block& block = *busy_block(access.region);
  if (access.writes) {
    block.last_download = access;
    return stop_comparing(block, access.region);
  }
  // Unless an earlier copy may still be filling it.
  if (!history.race_with(access, {})) {
    block.uploads.push_back({access, storage.getWeakStorageImpl(), access.region.checksum()});
  }
}

std::vector<Access> end_known_copies() {
  std::vector<Access> changed;
  for (auto each = busy_blocks.begin(); each != busy_blocks.end();) {
    std::erase_if(each->second.uploads, [&](const Upload& upload) {
      bool has_ended = known_to_host().has(upload.access.moment);
      if (has_ended && has_changed(upload)) changed.push_back(upload.access);
      return has_ended;
    });
    each = each->second.history.drop_known() ? std::next(each) : busy_blocks.erase(each);
  }
  observe_while_busy();
  return changed;
}

}  // namespace sim
