// An operator's arguments: walking over their tensors, and refusing what CUDA refuses.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

namespace sim {

using TensorMap = std::function<at::Tensor(const at::Tensor&)>;

// The defined tensors in a value, which may be a list.
std::vector<at::Tensor> tensors_in(const c10::IValue& value);
c10::IValue map_tensors(const c10::IValue& value, const TensorMap& map);
std::string_view out_of_place_name(const c10::FunctionSchema& schema);
bool is_histogram(const c10::FunctionSchema& schema);
bool is_written(const c10::Argument& argument);
bool makes_a_view(const c10::FunctionSchema& schema);

// The one device that a call runs on. Raises for a call that would fail on a GPU.
c10::DeviceIndex check_call(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments);

}  // namespace sim
