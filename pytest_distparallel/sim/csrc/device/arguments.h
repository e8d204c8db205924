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
// Finds a call's arguments by name. One that the operator does not have is None.
struct Named {
  const c10::FunctionSchema& schema;
  c10::ArrayRef<c10::IValue> arguments;

  c10::IValue operator()(const char* name) const {
    auto index = schema.argumentIndexWithName(name);
    return index ? arguments[*index] : c10::IValue();
  }
};

bool is_histogram(const c10::FunctionSchema& schema);
bool is_written(const c10::Argument& argument);
bool makes_a_view(const c10::FunctionSchema& schema);

// The one device that a call runs on. Raises for a call that would fail on a GPU.
c10::DeviceIndex check_call(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments);

}  // namespace sim
