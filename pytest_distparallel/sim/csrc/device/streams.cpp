#include "streams.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "../races/launches.h"
#include "context.h"
#include "memory.h"

namespace sim {
namespace {

// A queued kernel runs twice, so the host first gives communication this long to end.
std::chrono::milliseconds grace() {
  const char* given = std::getenv("SIM_LAUNCH_GRACE_MS");
  return std::chrono::milliseconds(given ? std::atoi(given) : 100);
}

// CUDA's launch queue is about this long, and a launch blocks while it is full.
constexpr size_t kLaunchQueue = 1024;

thread_local std::array<c10::StreamId, kMostDevices> current_stream_ids{};
std::atomic<c10::StreamId> last_stream_id = 0;
std::mutex streams_mutex;
auto& busy_streams = *new std::unordered_map<c10::Stream, Tasks>;

c10::Stream stream_of(c10::DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(device_type, resolve(device)), id);
}

struct Event {
  Tasks tasks;
  Past past;
  Clock::time_point recorded;

  Clock::time_point time() const {
    auto latest = recorded;
    for (auto& task : tasks) latest = std::max(latest, finish_time(*task));
    return latest;
  }
};

Event now_on(c10::Stream stream) {
  Past past = past_of(stream);
  return {pending_on(stream), past, Clock::now()};
}

// A copy, since another thread may record it again during a wait.
Event as_recorded(void* event) { return event ? *static_cast<Event*>(event) : Event(); }

bool query(const Event& event) {
  bool done = unfinished(event.tasks).empty();
  check_not_lost();
  if (done) note_host_wait(event.past);
  return done;
}

void wait_on_host(const Event& event) {
  wait(event.tasks);
  note_host_wait(event.past);
}

// How torch's device-agnostic code reaches devices, streams and events.
struct GuardImpl final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return device_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  c10::DeviceCapability getDeviceCapability(Device) const override { return {}; }
  Device getDevice() const override { return {device_type, current_device()}; }
  void setDevice(Device device) const override { set_device(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.index() < device_count()) setDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(c10::DeviceIndex device) const override { synchronize_device(device); }

  Stream getStream(Device device) const override { return current_stream(device.index()); }
  Stream getDefaultStream(Device device) const override { return stream_of(device.index(), 0); }
  Stream getNewStream(Device device, int) const override {
    Stream stream = new_stream(device.index());
    note_new_stream(stream);
    return stream;
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return new_stream(device.index());
  }
  Stream exchangeStream(Stream stream) const override {
    Stream previous = getStream(stream.device());
    current_stream_ids[previous.device_index()] = stream.id();
    return previous;
  }
  void* getStreamNativeHandle(Stream stream) const override {
    return reinterpret_cast<void*>(stream.id());
  }
  bool queryStream(const Stream& stream) const override { return query(now_on(stream)); }
  void synchronizeStream(const Stream& stream) const override { synchronize(stream); }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const Stream& stream) const override {
    record_stream(memory, stream);
  }

  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = now_on(stream);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    Event recorded = as_recorded(event);
    make_wait(stream, recorded.tasks, recorded.past);
  }
  bool queryEvent(void* event) const override { return query(as_recorded(event)); }
  void synchronizeEvent(void* event) const override { wait_on_host(as_recorded(event)); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(start && end && queryEvent(start) && queryEvent(end),
                "Both events must be completed before calculating elapsed time.");
    auto &first = *static_cast<Event*>(start), &second = *static_cast<Event*>(end);
    auto elapsed = second.time() - first.time();
    // Both were behind the same work. Programs divide by the answer.
    if (elapsed == elapsed.zero()) elapsed = second.recorded - first.recorded;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

}  // namespace

void register_guard() { c10::impl::registerDeviceGuard(device_type, new GuardImpl); }

c10::Stream current_stream(c10::DeviceIndex device) {
  return stream_of(device, current_stream_ids[resolve(device)]);
}

c10::Stream new_stream(c10::DeviceIndex device) { return stream_of(device, ++last_stream_id); }

Tasks pending_on(c10::Stream stream) {
  std::lock_guard lock(streams_mutex);
  auto found = busy_streams.find(stream);
  if (found == busy_streams.end()) return {};
  return unfinished(found->second);
}

void make_wait(c10::Stream stream, const Tasks& tasks, const Past& past) {
  order_after(stream, past);
  std::lock_guard lock(streams_mutex);
  Tasks& pending = busy_streams[stream];
  for (auto& task : tasks) {
    if (!std::ranges::count(pending, task)) pending.push_back(task);
  }
  for (auto& [_, others] : busy_streams) others = unfinished(std::move(others));
  std::erase_if(busy_streams, [](auto& entry) { return entry.second.empty(); });
}

void synchronize(c10::Stream stream) { wait_on_host(now_on(stream)); }

void synchronize_device(c10::DeviceIndex device) {
  Past past = past_of_device(resolve(device));
  wait_on_host({unfinished_on(resolve(device)), past, {}});
}

void drain(c10::Stream stream) { wait(pending_on(stream)); }

bool catch_up(c10::Stream stream) {
  Tasks pending = pending_on(stream);
  if (!has_kernel(pending)) return wait_for(pending, pending.empty() ? Clock::duration() : grace());
  if (queued_kernels() < kLaunchQueue) return false;
  wait(pending);
  return true;
}

void queue_kernel(c10::Stream stream, std::function<void()> kernel) {
  std::lock_guard lock(streams_mutex);
  Tasks& pending = busy_streams[stream];
  pending = {launch(Kind::kKernel, stream.device_index(), pending, std::move(kernel))};
}

}  // namespace sim
