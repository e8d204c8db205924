// The host's use of pinned memory while a copy to or from it may be under way.
#pragma once

#include "../device/memory.h"
#include "history.h"
#include "touches.h"

namespace sim {

// These take the GIL.
void note_host_use(std::string_view action, const Touches& touches);
// The race that reading the tensor now would be.
std::optional<Race> race_in_reading(std::string_view action, const at::Tensor& tensor);
// So that a simulated copy can run. Returns the copies to the host that were guarded.
std::vector<Access> lift_guards(const at::Tensor& tensor);
// The copy to the host that was last recorded for its block.
std::optional<Access> take_download(const at::Tensor& target);
void forget_pinned(const PinnedBlock& block);

// These need `order_mutex`, with which no tensor or storage may be copied: that can take the GIL.
// Null unless the memory is pinned.
History* pinned_history(const Region& region);
// Before the access is added to the history.
void note_pinned_copy(const Access& access);
// Returns the copies to the device whose source has changed in a way that no operator showed.
std::vector<Access> end_known_copies();

}  // namespace sim
