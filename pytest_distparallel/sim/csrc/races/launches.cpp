#include "launches.h"

#include "../device/memory.h"
#include "../device/streams.h"
#include "guard_pages.h"
#include "pinned.h"

namespace sim {
namespace {

thread_local Label next_label;

// Leaves of `whole` what comes before `part` and after it.
void cut_out(const Touch& part, Touches& touches) {
  for (size_t i = 0; i < touches.size(); ++i) {
    Touch whole = touches[i];
    if (!whole.region.contains(part.region)) continue;
    bool is_all = whole.region == part.region;
    if (!is_all && !part.region.repeats.empty()) continue;
    touches[i].region = {whole.region.start, part.region.start - whole.region.start};
    whole.region = {part.region.end(), whole.region.end() - part.region.end()};
    touches.insert(touches.begin() + ++i, whole);
  }
  auto is_empty = [](auto& touch) { return touch.region.run == 0; };
  touches.erase(std::remove_if(touches.begin(), touches.end(), is_empty), touches.end());
}

void record(const std::shared_ptr<Launch>& launch, const Touches& touches, const Past& before,
            Moment moment, std::vector<Race>& races) {
  c10::SmallVector<std::tuple<History*, Access, bool>, 4> accesses;
  std::optional<Race> race;
  for (const Touch& touch : touches) {
    bool is_on_host = touch.is_on_cpu();
    History* history = is_on_host ? pinned_history(touch.region) : history_of(touch.storage);
    if (!history) continue;
    Access access{touch.region, touch.writes, touch.picks, touch.dtype, launch, moment};
    // Memory that may have been reused is the lesser news.
    if (!race || race->allocated_on) {
      if (auto found = history->race_with(access, before)) race = found;
    }
    accesses.emplace_back(history, std::move(access), is_on_host);
  }
  for (auto& [history, access, is_on_host] : accesses) {
    if (is_on_host) note_pinned_copy(access);
    history->add(std::move(access));
  }
  if (race) races.push_back(*race);
}

}  // namespace

void note_kernel(c10::Stream stream, std::string_view action, const Touches& touches) {
  if (!is_watching() || touches.empty()) return;
  auto launch = std::make_shared<Launch>(Launch{Launch::kKernel, std::string(action), stream});
  std::vector<Race> races;
  {
    std::lock_guard lock(order_mutex());
    Timeline& timeline = timeline_of(stream);
    Past before = timeline.past;
    record(launch, touches, before, advance(timeline, stream.device_index()), races);
  }
  for (auto& race : races) report(race);
}

void label_next_call(Label label) { next_label = std::move(label); }

Use describe_call(Launch::Kind kind, at::TensorList inputs, at::TensorList outputs,
                  at::TensorList kept) {
  if (!is_watching()) return {};
  Use use{std::make_shared<Launch>(
              Launch{kind, kind == Launch::kTransfer ? "a transfer" : "a collective"}),
          {}};
  use.launch->label = std::move(next_label);
  Touches unchanged;
  for (auto& tensor : outputs) add_touch(use.touches, tensor, true);
  for (auto& tensor : kept) add_touch(unchanged, tensor, false);
  for (auto& part : unchanged) cut_out(part, use.touches);
  for (auto& tensor : inputs) add_touch(use.touches, tensor, false);
  return use;
}

Past note_calls(Timeline& communicator, c10::Stream stream, const std::vector<Use>& calls,
                std::vector<Race>& races) {
  std::lock_guard lock(order_mutex());
  communicator.past.add(past_of(stream));
  Past before = communicator.past;
  Moment moment = advance(communicator, stream.device_index());
  Past after = communicator.past;
  for (auto& call : calls) {
    if (!call.launch) continue;
    call.launch->stream = stream;
    call.launch->past = after;
    record(call.launch, call.touches, before, moment, races);
  }
  return after;
}

void note_wait(const std::vector<std::shared_ptr<Launch>>& calls, c10::Stream stream) {
  std::lock_guard lock(order_mutex());
  for (auto& call : calls) {
    if (call && !call->waited_on) call->waited_on = stream;
  }
}

void note_resize(const c10::Storage& storage) {
  History* history = is_watching() ? history_of(storage) : nullptr;
  if (!history) return;
  c10::Stream stream = current_stream(storage.device().index());
  std::unique_lock lock(order_mutex());
  std::vector<Access> calls = history->calls_in_flight(past_of(stream));
  lock.unlock();
  if (calls.empty()) return;
  Access resize = calls.back();
  resize.writes = true;
  resize.launch = std::make_shared<Launch>(Launch{Launch::kKernel, "resize_", stream});
  report({calls.back(), resize});
}

History new_history(c10::Stream owner, size_t bytes) {
  std::lock_guard lock(order_mutex());
  return History(owner, bytes);
}

void note_free(const History& history) {
  if (!is_watching()) return;
  std::unique_lock lock(order_mutex());
  Lines lines;
  if (history.is_shared()) {
    lock.unlock();
    lines = python_lines();
    lock.lock();
  }
  history.free(lines);
}

void note_empty_cache() {
  if (!is_watching()) return;
  std::lock_guard lock(order_mutex());
  drop_leftovers(all_launches());
}

void note_host_wait(const Past& past) {
  std::unique_lock lock(order_mutex());
  if (known_to_host().has(past)) return;
  add_to_host(past);
  drop_leftovers(past);
  std::vector<Access> changed = end_known_copies();
  std::vector<Race> reads = end_known_guards();
  lock.unlock();
  for (const Race& read : reads) report(read);
  for (const Access& upload : changed) {
    Access write = upload;
    write.writes = true;
    write.launch = std::make_shared<Launch>(Launch{Launch::kHost, ""});
    report({upload, write});
  }
}

}  // namespace sim
