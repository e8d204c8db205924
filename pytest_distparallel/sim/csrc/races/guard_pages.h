// numpy and C code read memory with no operator. So the pages that a copy to the host has yet to
// fill are protected until the host waits, and a fault on one is an early read. A page that the
// copy fills only in part is left alone, since a system call that rightly used the rest would fail.
#pragma once

#include "findings.h"

namespace sim {

size_t page_size();
size_t in_whole_pages(size_t bytes);
// With the copy's data in place.
void guard(const Access& download);
// Returns the copies that were guarded there.
std::vector<Access> unguard(const Region& region);
// Ends the guards of the copies that the host knows of, and returns the reads that any has caught.
std::vector<Race> end_known_guards();

}  // namespace sim
