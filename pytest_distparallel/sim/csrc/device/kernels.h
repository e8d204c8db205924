// Runs operators in stream order, with the CPU's kernels.
#pragma once

namespace sim {

// Call after the operators that have kernels of their own are registered.
void register_kernels();

}  // namespace sim
