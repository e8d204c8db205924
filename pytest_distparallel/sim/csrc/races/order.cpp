#include "order.h"

#include <array>
#include <unordered_map>

#include "../device/context.h"

namespace sim {
namespace {

struct Clocks {
  std::recursive_mutex mutex;
  uint64_t tick = 0;
  // The last launch of each chain.
  std::vector<uint64_t> ends;
  // Only those that are ahead of the host.
  std::unordered_map<c10::Stream, Timeline> streams;
  std::array<Past, kMostDevices> devices;
  Past host;
};

// Never destroyed, since tensors are freed as the process ends.
Clocks& clocks() {
  static auto& only = *new Clocks;
  return only;
}

size_t chain_for(const Timeline& timeline) {
  auto& ends = clocks().ends;
  auto may_extend = [&](size_t chain) {
    Moment end{chain, ends[chain]};
    return timeline.past.has(end) || clocks().host.has(end);
  };
  if (timeline.chain < ends.size() && may_extend(timeline.chain)) return timeline.chain;
  size_t chain = 0;
  while (chain < ends.size() && !may_extend(chain)) ++chain;
  if (chain == ends.size()) ends.push_back(0);
  return chain;
}

}  // namespace

bool Past::has(const Past& other) const {
  for (size_t chain = 0; chain < other.ticks_.size(); ++chain) {
    if (other.ticks_[chain] && !has({chain, other.ticks_[chain]})) return false;
  }
  return true;
}

void Past::add(Moment moment) {
  if (ticks_.size() <= moment.chain) ticks_.resize(moment.chain + 1);
  ticks_[moment.chain] = std::max(ticks_[moment.chain], moment.tick);
}

void Past::add(const Past& other) {
  for (size_t chain = other.ticks_.size(); chain-- > 0;) add({chain, other.ticks_[chain]});
}

std::recursive_mutex& order_mutex() { return clocks().mutex; }

Past past_of(c10::Stream stream) {
  std::lock_guard lock(order_mutex());
  auto found = clocks().streams.find(stream);
  return found == clocks().streams.end() ? Past() : found->second.past;
}

Past past_of_device(c10::DeviceIndex device) {
  std::lock_guard lock(order_mutex());
  Past past = clocks().devices[device];
  // One of them may only wait for another device.
  for (auto& [stream, timeline] : clocks().streams) {
    if (stream.device_index() == device) past.add(timeline.past);
  }
  return past;
}

Past all_launches() {
  std::lock_guard lock(order_mutex());
  Past past;
  for (auto& device : clocks().devices) past.add(device);
  return past;
}

void order_after(c10::Stream stream, const Past& past) {
  std::lock_guard lock(order_mutex());
  if (!clocks().host.has(past)) timeline_of(stream).past.add(past);
}

Timeline& timeline_of(c10::Stream stream) { return clocks().streams[stream]; }

Moment advance(Timeline& timeline, c10::DeviceIndex device) {
  timeline.chain = chain_for(timeline);
  Moment moment{timeline.chain, clocks().ends[timeline.chain] = ++clocks().tick};
  timeline.past.add(moment);
  clocks().devices[device].add(timeline.past);
  return moment;
}

const Past& known_to_host() { return clocks().host; }

void add_to_host(const Past& past) {
  clocks().host.add(past);
  std::erase_if(clocks().streams, [](auto& each) { return clocks().host.has(each.second.past); });
}

}  // namespace sim
