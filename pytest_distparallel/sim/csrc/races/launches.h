// Holds each launch against the earlier ones that used the same memory.
#pragma once

#include "history.h"
#include "touches.h"

namespace sim {

struct Use {
  std::shared_ptr<Launch> launch;
  Touches touches;
};

// Its touches of memory that is neither the device's nor pinned are left out. These take the GIL.
void note_kernel(c10::Stream stream, std::string_view action, const Touches& touches);
// The plugin's record of the call that this thread is about to make.
void label_next_call(Label label);
// `kept` are the inputs whose bytes stay as they are, although they are among the outputs too.
Use describe_call(Launch::Kind kind, at::TensorList inputs, at::TensorList outputs,
                  at::TensorList kept);
// Calls that run together, after `stream` and after the communicator's earlier ones. Returns what
// has ended once they have. The caller has a lock, and reports `races` when it has let go.
Past note_calls(Timeline& communicator, c10::Stream stream, const std::vector<Use>& calls,
                std::vector<Race>& races);
void note_wait(const std::vector<std::shared_ptr<Launch>>& calls, c10::Stream stream);
// The storage is about to lose its memory, although a process group may hold the tensor.
void note_resize(const c10::Storage& storage);
History new_history(c10::Stream owner, size_t bytes);
void note_free(const History& history);
// cudaFree waits for the device, so what has been freed is safe to reuse.
void note_empty_cache();
// The host has waited, or has seen that it need not.
void note_host_wait(const Past& past);

}  // namespace sim
