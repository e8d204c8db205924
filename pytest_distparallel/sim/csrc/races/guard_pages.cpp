#include "guard_pages.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../device/context.h"
#include "../device/memory.h"

namespace sim {
namespace {

// Each splits a mapping, of which Linux allows a process 65,530.
constexpr size_t kMostGuards = 4096;

struct Guard {
  Region pages;
  Access download;

  bool protect(int how) const {
    return mprotect(reinterpret_cast<void*>(pages.start), pages.run, how) == 0;
  }
};

auto& guards = *new std::vector<Guard>;
auto& caught = *new std::vector<Race>;
struct sigaction earlier_handler;

// A child inherits the guards, and perhaps a mutex that no thread of its own will unlock.
std::unique_lock<std::recursive_mutex> lock_unless_forked() {
  return is_in_bad_fork() ? std::unique_lock<std::recursive_mutex>()
                          : std::unique_lock(order_mutex());
}

template <class Predicate>
std::vector<Access> end_guards(Predicate is_over) {
  std::vector<Access> ended;
  std::erase_if(guards, [&](const Guard& each) {
    if (!is_over(each) || !each.protect(PROT_READ | PROT_WRITE)) return false;
    ended.push_back(each.download);
    return true;
  });
  return ended;
}

// The thread is in the middle of using a buffer, so it holds no lock of the allocator's.
void on_fault(int number, siginfo_t* signal, void*) {
  Region byte = Region::of_bytes(signal->si_addr, 1);
  auto* page = reinterpret_cast<const void*>(byte.start - byte.start % page_size());
  if (signal->si_code <= 0 || !is_pinned(page)) {
    // A real crash, which comes again when we return.
    sigaction(number, &earlier_handler, nullptr);
    earlier_handler.sa_handler = SIG_DFL;
    if (signal->si_code <= 0) raise(number);
    return;
  }
  std::shared_ptr<Launch> use;
  if (is_watching() && !BareOperators::is_active()) {
    use = std::make_shared<Launch>(Launch{Launch::kFault, "numpy or C code"});
  }
  auto lock = lock_unless_forked();
  for (auto& download : end_guards([&](const Guard& each) { return each.pages.contains(byte); })) {
    if (use) caught.push_back({download, {download.region, false, false, download.dtype, use}});
  }
}

// Each time, since faulthandler may have been turned on or off.
void handle_faults() {
  struct sigaction ours = {}, found;
  ours.sa_sigaction = on_fault;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &ours, &found);
  if (found.sa_sigaction != on_fault) earlier_handler = found;
}

}  // namespace

size_t page_size() {
  static size_t size = sysconf(_SC_PAGESIZE);
  return size;
}

size_t in_whole_pages(size_t bytes) {
  return (bytes + page_size() - 1) / page_size() * page_size();
}

void guard(const Access& download) {
  auto block = pinned_block(reinterpret_cast<const void*>(download.region.start));
  if (!block) return;
  int64_t first = in_whole_pages(download.region.start), end = download.region.end();
  bool ends_block = block->is_ours && end == Region::of_bytes(block->start, block->bytes).end();
  int64_t last = ends_block ? in_whole_pages(end) : end - end % page_size();
  std::lock_guard lock(order_mutex());
  if (!download.region.repeats.empty() || last <= first || guards.size() >= kMostGuards) return;
  if (known_to_host().has(download.moment)) return;
  handle_faults();
  Guard made{{first, last - first}, download};
  if (made.protect(PROT_NONE)) guards.push_back(made);
}

std::vector<Access> unguard(const Region& region) {
  auto lock = lock_unless_forked();
  return end_guards([&](const Guard& each) { return each.pages.overlaps(region); });
}

std::vector<Race> end_known_guards() {
  std::lock_guard lock(order_mutex());
  end_guards([](const Guard& each) { return known_to_host().has(each.download.moment); });
  return std::exchange(caught, {});
}

}  // namespace sim
