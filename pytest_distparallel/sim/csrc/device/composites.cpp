// Operators that torch calls on an accelerator, and for which the CPU's kernels will not do.
#include <ATen/ATen.h>
#include <torch/library.h>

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

void register_cells(torch::Library& library) {
  library.impl("_thnn_fused_lstm_cell", lstm_cell);
  library.impl("_thnn_fused_gru_cell", gru_cell);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("native_dropout", dropout);
  library.impl("fill_.Tensor", fill);
  // There are no nested tensors here, and this answer keeps TransformerEncoder from making any.
  library.impl("_nested_tensor_from_mask_left_aligned",
               [](const at::Tensor&, const at::Tensor&) { return false; });
  register_cells(library);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { register_cells(library); }

}  // namespace sim
