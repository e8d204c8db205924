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
  size_t checksum;
};

struct Block {
  History history;
  // The last of each region.
  std::map<Region, Upload> uploads;
  std::optional<Access> last_download;
};

// Only those with a copy under way, by their addresses.
auto& busy_blocks = *new std::map<const void*, Block>;
auto& changed_sources = *new std::vector<Access>;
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
  std::erase_if(block.uploads, [&](auto& upload) { return upload.first.overlaps(written); });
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
  const void* block = memory.device().is_cpu() ? block_of(memory.get()) : nullptr;
  if (!block) return false;
  std::lock_guard lock(order_mutex());
  return busy_blocks.contains(block);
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
    for (auto& element : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      if (!element.isTensor()) continue;
      // The device sees those itself.
      if (element.toTensor().key_set().has(dispatch_key())) return nullptr;
      is_busy = is_busy || is_in_busy_block(element.toTensor());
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

void compare(const Upload& upload) {
  if (upload.access.region.checksum() != upload.checksum) changed_sources.push_back(upload.access);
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

std::vector<Access> lift_guards(const at::Tensor& tensor) {
  bool may_be_guarded = tensor.is_cpu() && tensor.numel() > 0 && is_in_busy_block(tensor);
  return may_be_guarded ? unguard(Region::of(tensor)) : std::vector<Access>();
}

std::optional<Access> take_download(const at::Tensor& target) {
  Region region = Region::of(target);
  std::lock_guard lock(order_mutex());
  Block* block = busy_block(region);
  return block ? std::exchange(block->last_download, std::nullopt) : std::nullopt;
}

void forget_pinned(const PinnedBlock& block) {
  unguard(Region::of_bytes(block.start, block.bytes));
  if (is_in_bad_fork()) return;
  std::lock_guard lock(order_mutex());
  if (auto busy = busy_blocks.extract(block.start)) {
    for (auto& [_, upload] : busy.mapped().uploads) compare(upload);
  }
  observe_while_busy();
}

History* pinned_history(const Region& region) {
  const void* block = block_of(region);
  if (!block) return nullptr;
  History* history = &busy_blocks[block].history;
  observe_while_busy();
  return history;
}

void note_pinned_copy(const Access& access) {
  Block& block = *busy_block(access.region);
  if (access.writes) {
    block.last_download = access;
    return stop_comparing(block, access.region);
  }
  // Registered memory may be freed unseen, and an earlier copy may still be filling any.
  bool is_ours = pinned_block(reinterpret_cast<const void*>(access.region.start))->is_ours;
  if (!is_ours || block.history.race_with(access, {})) return;
  Upload upload{access, access.region.checksum()};
  auto [known, is_new] = block.uploads.try_emplace(access.region, upload);
  if (known->second.checksum != upload.checksum) changed_sources.push_back(known->second.access);
  if (!is_new) known->second = upload;
}

std::vector<Access> end_known_copies() {
  for (auto each = busy_blocks.begin(); each != busy_blocks.end();) {
    std::erase_if(each->second.uploads, [](auto& entry) {
      bool has_ended = known_to_host().has(entry.second.access.moment);
      if (has_ended) compare(entry.second);
      return has_ended;
    });
    each = each->second.history.drop_known() ? std::next(each) : busy_blocks.erase(each);
  }
  observe_while_busy();
  return std::exchange(changed_sources, {});
}

}  // namespace sim
