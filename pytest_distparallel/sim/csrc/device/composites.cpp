// Operators that torch calls on an accelerator, and for which the CPU's kernels will not do.
#include <ATen/ATen.h>

#include <numeric>

#include "identity.h"
#include "kernels.h"

namespace sim {
namespace {

using Bias = const std::optional<at::Tensor>&;

// The CPU's kernel would draw from the CPU's generator.
std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, double rate,
                                           std::optional<bool> train) {
  double kept = train.value_or(true) ? 1 - rate : 1;
  at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept);
  return {input * mask * (kept == 0 ? 0 : 1 / kept), mask};
}

// The value may be on any device, whichever the tensor is on.
at::Tensor& fill(at::Tensor& tensor, const at::Tensor& value) {
  TORCH_CHECK(value.dim() == 0, "fill_ only supports 0-dimension value tensor");
  return tensor.device() == value.device() ? tensor.copy_(value.clone())
                                           : tensor.fill_(value.item());
}

at::Tensor biased(const at::Tensor& gates, Bias bias) {
  return bias && bias->defined() ? gates + *bias : gates;
}

// The last result of each cell is a workspace for a fused backward pass, which autograd replaces.
std::tuple<at::Tensor, at::Tensor, at::Tensor> lstm_cell(const at::Tensor& input,
                                                         const at::Tensor& hidden,
                                                         const at::Tensor& cell, Bias input_bias,
                                                         Bias hidden_bias) {
  auto gates = (biased(input, input_bias) + biased(hidden, hidden_bias)).chunk(4, 1);
  at::Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, cell.new_empty({0})};
}

std::tuple<at::Tensor, at::Tensor> gru_cell(const at::Tensor& input, const at::Tensor& hidden,
                                            const at::Tensor& state, Bias input_bias,
                                            Bias hidden_bias) {
  auto x = biased(input, input_bias).chunk(3, 1), h = biased(hidden, hidden_bias).chunk(3, 1);
  at::Tensor candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
  return {candidate + (x[1] + h[1]).sigmoid() * (state - candidate), state.new_empty({0})};
}

// A GPU's softmax reads float16 and writes float32 in one kernel (half_to_float).
void softmax(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& input = torch::jit::peek(*stack, 0, 3);
  if (std::exchange(stack->back(), false).toBool()) input = input.toTensor().to(at::kFloat);
  call_cpu_kernel(op, stack);
}

void softmax_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::ScalarType wide = torch::jit::peek(*stack, 0, 4).toTensor().scalar_type();
  at::ScalarType of_input = std::exchange(stack->back(), wide).toScalarType();
  call_cpu_kernel(op, stack);
  stack->back() = stack->back().toTensor().to(of_input);
}

// CUDA's takes integers too, with which routers count their tokens.
void histogram(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& input = torch::jit::peek(*stack, 0, 4);
  at::ScalarType dtype = input.toTensor().scalar_type();
  if (c10::isIntegralType(dtype, false)) input = input.toTensor().to(at::kDouble);
  call_cpu_kernel(op, stack);
  stack->back() = stack->back().toTensor().to(dtype);
}

void answer_no(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(false);
}

// A product with `out_dtype`, which is that of its inputs, or float32 for narrower ones.
void product_as(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  auto first = stack->end() - schema.arguments().size();
  auto wanted = first + *schema.argumentIndexWithName("out_dtype");
  at::ScalarType dtype = wanted->toScalarType(), given = wanted[-1].toTensor().scalar_type();
  TORCH_CHECK(wanted[-2].toTensor().scalar_type() == given, "input dtypes must be the same");
  TORCH_CHECK(dtype == given || (dtype == at::kFloat && c10::isReducedFloatingType(given)),
              "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
  for (auto input = first; input != wanted; ++input) *input = input->toTensor().to(dtype);
  stack->erase(wanted);
  const char* overload = schema.overload_name() == "dtype" ? "" : "out";
  call_cpu_kernel(c10::Dispatcher::singleton().findSchemaOrThrow(schema.name().c_str(), overload),
                  stack);
}

// A GPU raises nothing for an integer divided by zero. Rounded down it is 0 (generic_math.h).
// Otherwise it is undefined, and NVIDIA's GPUs set its bits.
void divide(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto is_integer = [](const c10::IValue& value) {
    return value.isTensor() ? c10::isIntegralType(value.toTensor().scalar_type(), true)
                            : value.isInt();
  };
  auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  auto mode = op.schema().argumentIndexWithName("rounding_mode");
  at::Tensor divisor = arguments[1].toTensor();
  if (!is_integer(arguments[0]) || !is_integer(divisor) || (mode && arguments[*mode].isNone()) ||
      divisor.unsafeGetTensorImpl()->is_wrapped_number()) {
    return call_cpu_kernel(op, stack);
  }
  bool rounds_down = mode ? arguments[*mode].toStringRef() == "floor"
                          : op.schema().name().starts_with("aten::floor_divide");
  at::Tensor is_zero = divisor == 0;
  torch::jit::peek(*stack, 1, arguments.size()) = divisor.masked_fill(is_zero, 1);
  call_cpu_kernel(op, stack);
  stack->back().toTensor().masked_fill_(is_zero, rounds_down ? 0 : -1);
}

// The fused kernel keeps only its input and `rstd`, which is float32 for a narrower input.
void rms_norm_backward(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  auto given = torch::jit::pop(*stack, 6);
  const at::Tensor &input = given[1].toTensor(), &rstd = given[3].toTensor();
  std::vector<int64_t> shape = given[2].toIntVector(), dims(shape.size());
  std::iota(dims.begin(), dims.end(), input.dim() - std::ssize(shape));
  at::Tensor weight = given[4].toOptional<at::Tensor>().value_or(at::Tensor());
  at::Tensor gradient = given[0].toTensor().to(rstd.scalar_type()), normal = input * rstd;
  at::Tensor of_input, of_weight;
  if (given[5].toBoolList()[0]) {
    at::Tensor scaled = weight.defined() ? gradient * weight : gradient;
    of_input = (scaled - normal * (scaled * normal).mean(dims, true)) * rstd;
    of_input = of_input.to(input.scalar_type()).contiguous();
  }
  if (given[5].toBoolList()[1] && weight.defined()) {
    of_weight = (gradient * normal).sum_to_size(shape).to(weight.scalar_type()).contiguous();
  }
  torch::jit::push(*stack, of_input, of_weight);
}

template <BoxedKernel* function>
void launch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_with(function, op, stack);
}

template <BoxedKernel* kernel>
void serve(torch::Library& library, std::initializer_list<const char*> operators) {
  for (const char* name : operators) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<kernel>());
  }
}

void register_cells(torch::Library& library) {
  library.impl("_thnn_fused_lstm_cell", lstm_cell);
  library.impl("_thnn_fused_gru_cell", gru_cell);
}

}  // namespace

void register_composites() {
  auto& library = library_for(dispatch_key());
  library.impl("native_dropout", dropout);
  library.impl("fill_.Tensor", fill);
  serve<launch<histogram>>(library, {"histc"});
  serve<launch<softmax>>(library, {"_softmax", "_log_softmax"});
  serve<launch<softmax_backward>>(library,
                                  {"_softmax_backward_data", "_log_softmax_backward_data"});
  serve<launch<product_as>>(
      library, {"mm.dtype", "bmm.dtype", "addmm.dtype", "baddbmm.dtype", "mm.dtype_out",
                "bmm.dtype_out", "addmm.dtype_out", "baddbmm.dtype_out"});
  serve<launch<divide>>(
      library, {"div.Tensor_mode", "div_.Tensor_mode", "div.out_mode", "floor_divide",
                "floor_divide_.Tensor", "floor_divide.out", "remainder.Tensor", "remainder_.Tensor",
                "remainder.Tensor_out", "remainder.Scalar_Tensor", "fmod.Tensor", "fmod_.Tensor",
                "fmod.Tensor_out"});
  serve<run_operator>(library, {"_fused_rms_norm"});
  serve<launch<rms_norm_backward>>(library, {"_fused_rms_norm_backward"});
  serve<answer_no>(library, {"_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor",
                             "_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor"});
  // There are no nested tensors here, and this answer keeps TransformerEncoder from making any.
  serve<answer_no>(library, {"_nested_tensor_from_mask_left_aligned"});
  register_cells(library);
  register_cells(library_for(autograd_key()));
}

}  // namespace sim
