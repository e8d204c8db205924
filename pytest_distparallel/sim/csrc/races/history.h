// The accesses to one block of memory that the host has not waited for, and those that were still
// open when its memory was last freed. Everything here needs `order_mutex`.
#pragma once

#include "findings.h"

namespace sim {

// An access to memory that has been freed since.
struct Leftover {
  Access access;
  Lines freed_at;
};

using Leftovers = c10::SmallVector<std::shared_ptr<const Leftover>, 2>;

class History {
 public:
  // For pinned memory, which torch does not reuse while a copy needs it.
  History() = default;
  // For a new block of the device's. A caching allocator may give it any memory that was freed on
  // the same stream and in the same pool, so it inherits what was left undone there.
  History(c10::Stream owner, size_t bytes);

  // `past` is what the access comes after, besides all that the host knows.
  std::optional<Race> race_with(const Access& access, const Past& past) const;
  void add(Access access);
  // Returns whether any access is left.
  bool drop_known();
  std::vector<Access> calls_in_flight(const Past& past) const;

  void record_stream(c10::Stream stream);
  // Whether another stream may still use it, so that a report would show where it was freed.
  bool is_shared() const;
  void free(const Lines& lines) const;

 private:
  struct Chain {
    size_t index;
    // Oldest first.
    std::vector<Access> accesses;
    size_t tidy_at = 8;
    // With these, most accesses need not be held against each.
    uint64_t last_write = 0;
    int64_t lowest = INT64_MAX, highest = 0;

    void tidy();
  };

  // What has ended before the allocator can hand the memory out again.
  Past ended_before_reuse() const;

  c10::SmallVector<Chain, 1> chains_;
  std::optional<c10::Stream> owner_;
  bool is_large_ = false;
  std::vector<c10::Stream> recorded_;
  Leftovers inherited_;
};

void drop_leftovers(const Past& ended);

}  // namespace sim
