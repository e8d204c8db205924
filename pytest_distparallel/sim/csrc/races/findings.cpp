#include "findings.h"

#include <atomic>
#include <set>
#include <unordered_map>

#include "../device/context.h"

namespace sim {
namespace {

std::atomic<bool> watching = false, strict = false, guarding = false, has_used_own = false,
                  has_downloaded = false;
std::atomic<c10::DeviceIndex> own_index = -1;
auto& told = *new std::set<std::tuple<std::string, Lines, Lines>>;
auto& downloads = *new Past;
auto& stream_origins = *new std::unordered_map<c10::Stream, Lines>;

bool is_news(std::string what, const Lines& one, const Lines& other = {}) {
  std::lock_guard lock(order_mutex());
  return told.emplace(std::move(what), one, other).second;
}

}  // namespace

Listeners& listeners() {
  static auto& only = *new Listeners;
  return only;
}

void begin_watching(c10::DeviceIndex own_device, bool is_strict, bool guards_pages) {
  std::lock_guard lock(order_mutex());
  told.clear();
  own_index = own_device;
  strict = is_strict;
  guarding = guards_pages;
  has_used_own = false;
  watching = true;
}

void end_watching() { watching = false; }

bool has_used_own_device() { return has_used_own; }

// A child that cannot use the device may have been forked while the mutex was held.
bool is_watching() { return watching && !is_in_bad_fork(); }

bool is_strict() { return strict; }

bool guards_pages() { return guarding; }

void report(const Race& race) {
  const Launch &earlier = *race.earlier.launch, &later = *race.later.launch;
  std::string what = c10::str(earlier.action, later.action, race.allocated_on.has_value());
  if (is_watching() && is_news(what, earlier.lines, later.lines)) listeners().race(race);
}

void note_allocation(c10::DeviceIndex device, bool pins) {
  if (!is_watching() || own_index < 0) return;
  if (device == own_index) {
    has_used_own = true;
  } else if (Lines lines = python_lines(); is_news(c10::str(+device, pins), lines)) {
    listeners().other_device(device, pins, lines);
  }
}

void note_download(const Past& past) {
  std::unique_lock lock(order_mutex());
  downloads.add(past);
  lock.unlock();
  if (!has_downloaded.exchange(true)) listeners().download();
}

bool forget_downloads() {
  std::lock_guard lock(order_mutex());
  if (known_to_host().has(downloads)) has_downloaded = false;
  return !has_downloaded;
}

void note_new_stream(c10::Stream stream) {
  Lines lines = is_watching() ? python_lines() : Lines();
  std::lock_guard lock(order_mutex());
  stream_origins[stream] = std::move(lines);
}

std::optional<Lines> lines_that_made(c10::Stream stream) {
  std::lock_guard lock(order_mutex());
  auto found = stream_origins.find(stream);
  return found == stream_origins.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace sim
