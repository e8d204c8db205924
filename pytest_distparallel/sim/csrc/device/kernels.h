// Runs operators in stream order, with the CPU's kernels.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace sim {

using BoxedKernel = void(const c10::OperatorHandle&, torch::jit::Stack*);

void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack);
// With `function` for the CPU's kernel. It is one launch, and only its results take device memory.
void run_with(BoxedKernel* function, const c10::OperatorHandle& op, torch::jit::Stack* stack);
// With the arguments as they are, which will do for a view or a composite.
void call_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack);
// How many kernels and copies this process has asked of any device.
uint64_t launch_count();
void count_launch();

// Each is in the file of its name. Call the first one first, since it gives every operator a
// kernel, and a later kernel takes the place of an earlier one.
void register_fallbacks();
void register_attention();
void register_autocast();
void register_batch_norm();
void register_composites();
void register_copies();
void register_tensors();

}  // namespace sim
