// Moves bytes between a group's ranks. Every collective is made of these.
#pragma once

#include <ATen/core/Tensor.h>

#include "wire.h"

namespace simccl {

// The call in which two ranks make their own communicator.
constexpr const char* kPairing = "a first transfer";
// The call in which a group is split.
constexpr const char* kSplitting = "a split";

struct Message {
  int peer;
  // Flat, on the host.
  at::Tensor data;
  // What both ends must agree on besides the size. Empty for a lone send or receive.
  std::string call;
};

// Messages that are all under way together, as those between ncclGroupStart and ncclGroupEnd are.
struct Exchange {
  std::vector<Message> sends, receives;
  // Before the first message and after the last.
  std::vector<std::function<void()>> before, after;

  void add(const Exchange& other);
  // Blocks until the peers have done their part. `place` identifies this rank's device, or is 0
  // if ranks may share one.
  void run(Wire& wire, size_t place) const;
};

// The `numel` elements at a tensor's address, whatever its strides: all that NCCL is told of it.
at::Tensor buffer_of(const at::Tensor& tensor);

}  // namespace simccl
