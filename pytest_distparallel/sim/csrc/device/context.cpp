#include "context.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <sstream>
#include <vector>

namespace sim {
namespace {

constexpr int64_t kUsualDevices = 8, kDefaultCapacity = int64_t(80) << 30;

thread_local c10::DeviceIndex current_index = 0;
std::atomic<bool> initialized = false;
bool in_bad_fork = false;
// Read once the process uses a device, since a forked rank gets its variables after the import.
std::vector<int> visible_at_start;
size_t capacity_at_start;

int64_t number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text ? std::atoll(text) : 0;
}

size_t read_capacity() {
  int64_t given = number_in("DISTPARALLEL_SIM_MEMORY");
  return given > 0 ? given : kDefaultCapacity;
}

std::vector<int> read_visible_devices() {
  int64_t asked = number_in("DISTPARALLEL_SIM_COUNT");
  int64_t installed = std::max(asked > 0 ? asked : kUsualDevices, number_in("LOCAL_WORLD_SIZE"));
  const char* mask = std::getenv(visibility_variable());
  // Level Zero takes an empty mask for none.
  bool has_mask = mask && (*mask || device_type != c10::kXPU);
  // Plain sim always has its eight, and a mask may name any of those.
  if (has_mask || device_type == c10::kPrivateUse1) installed = std::max(installed, kUsualDevices);
  installed = std::min<int64_t>(installed, kMostDevices);
  std::vector<int> found;
  if (!has_mask) {
    found.resize(installed);
    std::iota(found.begin(), found.end(), 0);
    return found;
  }
  std::istringstream entries(mask);
  // A bad or repeated entry ends the list.
  for (int index; entries >> index && index >= 0 && index < installed;) {
    if (std::ranges::count(found, index)) break;
    found.push_back(index);
    if (char comma; !(entries >> comma) || comma != ',') break;
  }
  return found;
}

}  // namespace

const char* visibility_variable() {
  return by_type<const char*>("SIM_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK");
}

c10::DeviceIndex device_count() {
  return initialized ? visible_at_start.size() : read_visible_devices().size();
}

int physical_index(c10::DeviceIndex index) {
  initialize();
  return visible_at_start.at(resolve(index));
}

size_t capacity() { return initialized ? capacity_at_start : read_capacity(); }

c10::DeviceIndex current_device() { return current_index; }

void set_device(c10::DeviceIndex index) { current_index = resolve(index); }

c10::DeviceIndex resolve(c10::DeviceIndex index) {
  if (index < 0) return current_index;
  TORCH_CHECK(index < device_count(), device_label(), " error: invalid device ordinal ", +index,
              ", with ", +device_count(), " visible");
  return index;
}

void initialize() {
  TORCH_CHECK(!in_bad_fork, "Cannot re-initialize ", device_label(),
              " in forked subprocess: as on a GPU, use the 'spawn' start method, or keep the "
              "child's tensors on the CPU");
  if (initialized) return;
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (initialized) return;
  visible_at_start = read_visible_devices();
  TORCH_CHECK(!visible_at_start.empty(), device_label(), " error: ", visibility_variable(),
              " leaves no device");
  capacity_at_start = read_capacity();
  pthread_atfork(nullptr, nullptr, [] { in_bad_fork = true; });
  initialized = true;
}

bool is_initialized() { return initialized && !in_bad_fork; }

bool is_in_bad_fork() { return in_bad_fork; }

}  // namespace sim
