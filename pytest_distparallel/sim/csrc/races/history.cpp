#include "history.h"

#include <algorithm>
#include <array>
#include <unordered_map>

namespace sim {
namespace {

// CUDA's and XPU's allocators keep blocks up to this size apart from larger ones (kSmallSize).
constexpr size_t kSmallSize = 1 << 20;

// For the small pool and the large, and each stream that allocates: the last of each chain.
auto& pools = *new std::array<std::unordered_map<c10::Stream, Leftovers>, 2>;

bool is_open(const Access& access, const Past& past = {}) {
  return !past.has(access.moment) && !known_to_host().has(access.moment);
}

// Whatever comes after an access also comes after the earlier ones of its chain, so it can stand
// for those that are the same in this.
std::tuple<const Region&, bool, bool> identity_of(const Access& access) {
  return {access.region, access.writes, access.picks};
}

bool conflict(const Access& one, const Access& other) {
  if (!(one.writes || other.writes) || (one.picks && other.picks)) return false;
  if (one.picks) return other.region.contains(one.region);
  return other.picks ? one.region.contains(other.region) : one.region.overlaps(other.region);
}

}  // namespace

History::History(c10::Stream owner, size_t bytes) : owner_(owner), is_large_(bytes > kSmallSize) {
  auto& leftovers = pools[is_large_];
  if (auto found = leftovers.find(owner); found != leftovers.end()) inherited_ = found->second;
}

std::optional<Race> History::race_with(const Access& access, const Past& past) const {
  const Access* found = nullptr;
  // A write says more than a read, and a later access more than an earlier one.
  auto weight = [](const Access& each) { return std::pair(each.writes, each.moment.tick); };
  for (auto& chain : chains_) {
    Moment write{chain.index, chain.last_write};
    if (!access.writes && (!write.tick || past.has(write) || known_to_host().has(write))) continue;
    if (access.region.end() <= chain.lowest || chain.highest <= access.region.start) continue;
    for (auto each = chain.accesses.rbegin(); each != chain.accesses.rend(); ++each) {
      if (!is_open(*each, past)) break;
      if ((!found || weight(*each) > weight(*found)) && conflict(*each, access)) found = &*each;
    }
  }
  if (found) return Race{*found, access};
  if (!access.writes) return std::nullopt;
  for (auto& left : inherited_) {
    if (is_open(left->access, past)) return Race{left->access, access, owner_, left->freed_at};
  }
  return std::nullopt;
}

void History::add(Access access) {
  auto chain = std::ranges::find(chains_, access.moment.chain, &Chain::index);
  if (chain == chains_.end()) chain = &chains_.emplace_back(Chain{access.moment.chain, {}});
  if (!chain->accesses.empty() && identity_of(chain->accesses.back()) == identity_of(access)) {
    chain->accesses.pop_back();
  }
  if (chain->accesses.size() >= chain->tidy_at) chain->tidy();
  if (access.writes) chain->last_write = access.moment.tick;
  chain->lowest = std::min(chain->lowest, access.region.start);
  chain->highest = std::max(chain->highest, access.region.end());
  chain->accesses.push_back(std::move(access));
}

void History::Chain::tidy() {
  std::erase_if(accesses, [](auto& each) { return !is_open(each); });
  std::ranges::reverse(accesses);
  std::ranges::stable_sort(accesses, {}, identity_of);
  accesses.erase(std::ranges::unique(accesses, {}, identity_of).begin(), accesses.end());
  std::ranges::sort(accesses, {}, [](auto& each) { return each.moment.tick; });
  tidy_at = 2 * accesses.size() + 8;
}

bool History::drop_known() {
  auto is_over = [](auto& chain) { return !is_open(chain.accesses.back()); };
  chains_.erase(std::remove_if(chains_.begin(), chains_.end(), is_over), chains_.end());
  return !chains_.empty();
}

std::vector<Access> History::calls_in_flight(const Past& past) const {
  std::vector<Access> found;
  for (auto& chain : chains_) {
    std::ranges::copy_if(chain.accesses, std::back_inserter(found), [&](auto& each) {
      return each.launch->is_call() && !each.launch->waited_on && is_open(each, past);
    });
  }
  return found;
}

void History::record_stream(c10::Stream stream) {
  // The allocator takes no note of the block's own stream.
  if (stream != owner_ && !std::ranges::count(recorded_, stream)) recorded_.push_back(stream);
}

// ProcessGroupNCCL holds a collective's tensors until its wait, and records its own stream for
// those of a transfer.
Past History::ended_before_reuse() const {
  Past ended;
  for (c10::Stream stream : recorded_) ended.add(past_of(stream));
  for (auto& chain : chains_) {
    for (auto& each : chain.accesses) {
      const Launch& launch = *each.launch;
      if (launch.kind == Launch::kTransfer || (launch.is_call() && !launch.waited_on)) {
        ended.add(launch.past);
      }
    }
  }
  return ended;
}

bool History::is_shared() const {
  return std::ranges::any_of(chains_, [&](auto& chain) {
    const Access& last = chain.accesses.back();
    return is_open(last) && (last.launch->is_call() || last.launch->stream != owner_);
  });
}

void History::free(const Lines& lines) const {
  if (!owner_ || chains_.empty()) return;
  Past ended = ended_before_reuse();
  for (auto& chain : chains_) {
    const Access& last = chain.accesses.back();
    if (!is_open(last, ended)) continue;
    auto& open = pools[is_large_][*owner_];
    auto known =
        std::ranges::find(open, chain.index, [](auto& l) { return l->access.moment.chain; });
    if (known == open.end()) {
      open.push_back(std::make_shared<Leftover>(Leftover{last, lines}));
    } else if ((*known)->access.moment.tick < last.moment.tick) {
      *known = std::make_shared<Leftover>(Leftover{last, lines});
    }
  }
}

void drop_leftovers(const Past& ended) {
  auto has_ended = [&](auto& left) { return ended.has(left->access.moment); };
  for (auto& leftovers : pools) {
    for (auto& [_, open] : leftovers) {
      open.erase(std::remove_if(open.begin(), open.end(), has_ended), open.end());
    }
    std::erase_if(leftovers, [](auto& entry) { return entry.second.empty(); });
  }
}

}  // namespace sim
