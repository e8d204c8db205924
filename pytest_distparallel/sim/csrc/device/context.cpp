#include "context.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <sstream>
#include <vector>

namespace sim {
namespace {

thread_local c10::DeviceIndex current_index = 0;
std::atomic<bool> initialized = false;
bool in_bad_fork = false;
// Read once the process uses a device, since a forked rank gets its variables after the import.
std::vector<int> visible_at_start;

std::vector<int> read_visible_devices() {
  const char* mask = std::getenv("SIM_VISIBLE_DEVICES");
  std::istringstream entries(mask ? mask : "0,1,2,3,4,5,6,7");
  std::vector<int> found;
  // A bad or repeated entry ends the list.
  for (int index; entries >> index && index >= 0 && index < kInstalledDevices;) {
    if (std::ranges::count(found, index)) break;
    found.push_back(index);
    if (char comma; !(entries >> comma) || comma != ',') break;
  }
  return found;
}

}  // namespace

c10::DeviceIndex device_count() {
  return initialized ? visible_at_start.size() : read_visible_devices().size();
}

int physical_index(c10::DeviceIndex index) {
  initialize();
  return visible_at_start.at(resolve(index));
}

c10::DeviceIndex current_device() { return current_index; }

void set_device(c10::DeviceIndex index) { current_index = resolve(index); }

c10::DeviceIndex resolve(c10::DeviceIndex index) {
  if (index < 0) return current_index;
  TORCH_CHECK(index < device_count(), "sim error: invalid device ordinal ", +index, ", with ",
              +device_count(), " visible");
  return index;
}

void initialize() {
  TORCH_CHECK(!in_bad_fork,
              "Cannot re-initialize sim in a forked subprocess: as with CUDA, use the 'spawn' "
              "start method, or keep the child's tensors on the CPU");
  static std::once_flag once;
  std::call_once(once, [] {
    visible_at_start = read_visible_devices();
    TORCH_CHECK(!visible_at_start.empty(), "sim error: SIM_VISIBLE_DEVICES leaves no device");
    pthread_atfork(nullptr, nullptr, [] { in_bad_fork = true; });
    initialized = true;
  });
}

bool is_initialized() { return initialized && !in_bad_fork; }

bool is_in_bad_fork() { return in_bad_fork; }

}  // namespace sim
