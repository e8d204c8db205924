// What a GPU refuses under torch.use_deterministic_algorithms, although the CPU runs it.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

namespace sim {

void check_determinism(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments);

}  // namespace sim
