// The steps of SyncBatchNorm, which torch has for accelerators only, and the mixed dtypes that a
// GPU's batch norm takes.
#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "arguments.h"
#include "identity.h"
#include "kernels.h"

namespace sim {
namespace {

using Optional = const std::optional<at::Tensor>&;

bool is_given(Optional tensor) { return tensor && tensor->defined(); }

// One row for each channel, in the dtype that sums are made in.
at::Tensor by_channel(const at::Tensor& tensor) {
  return tensor.transpose(0, 1).flatten(1).to(at::toOpMathType(tensor.scalar_type()));
}

at::Tensor shaped_like(const at::Tensor& input, const at::Tensor& rows) {
  return at::empty_like(input).copy_(rows.view(input.transpose(0, 1).sizes()).transpose(0, 1));
}

at::Tensor scale_of(const at::Tensor& invstd, Optional weight) {
  return (is_given(weight) ? invstd * *weight : invstd).unsqueeze(1);
}

std::tuple<at::Tensor, at::Tensor> local_statistics(const at::Tensor& input, double epsilon) {
  auto [variance, mean] = at::var_mean(by_channel(input), 1, false);
  return {mean, (variance + epsilon).rsqrt()};
}

std::tuple<at::Tensor, at::Tensor> merge_statistics(const at::Tensor&, const at::Tensor& means,
                                                    const at::Tensor& invstds,
                                                    Optional running_mean,
                                                    Optional running_variance, double momentum,
                                                    double epsilon, const at::Tensor& counts) {
  at::Tensor sizes = counts.to(means.dtype()).unsqueeze(1), total = sizes.sum();
  at::Tensor mean = (means * sizes).sum(0) / total;
  at::Tensor squares = ((invstds.pow(-2) - epsilon + (means - mean).square()) * sizes).sum(0);
  if (is_given(running_mean)) running_mean->mul_(1 - momentum).add_(mean, momentum);
  if (is_given(running_variance)) {
    running_variance->mul_(1 - momentum).add_(squares / (total - 1), momentum);
  }
  return {mean, (squares / total + epsilon).rsqrt()};
}

at::Tensor normalize(const at::Tensor& input, Optional weight, Optional bias,
                     const at::Tensor& mean, const at::Tensor& invstd, double) {
  at::Tensor rows = (by_channel(input) - mean.unsqueeze(1)) * scale_of(invstd, weight);
  return shaped_like(input, (is_given(bias) ? rows + bias->unsqueeze(1) : rows).contiguous());
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> local_gradient_sums(
    const at::Tensor& gradient, const at::Tensor& input, const at::Tensor& mean,
    const at::Tensor& invstd, Optional weight, bool, bool, bool) {
  at::Tensor rows = by_channel(gradient), plain = rows.sum(1);
  at::Tensor centred = (rows * (by_channel(input) - mean.unsqueeze(1))).sum(1);
  auto dtype = (is_given(weight) ? *weight : plain).scalar_type();
  return {plain, centred, (centred * invstd).to(dtype), plain.to(dtype, false, true)};
}

at::Tensor input_gradient(const at::Tensor& gradient, const at::Tensor& input,
                          const at::Tensor& mean, const at::Tensor& invstd, Optional weight,
                          const at::Tensor& plain, const at::Tensor& centred,
                          const at::Tensor& counts) {
  at::Tensor total = counts.sum(), slope = (centred * invstd.square() / total).unsqueeze(1);
  at::Tensor rows = by_channel(gradient) - (plain / total).unsqueeze(1) -
                    (by_channel(input) - mean.unsqueeze(1)) * slope;
  return shaped_like(input, (rows * scale_of(invstd, weight)).contiguous());
}

// batch_norm_backward_cuda's fused kernel wants the statistics in the weight's dtype.
bool is_one_kernel(const at::Tensor& input, bool trains, const c10::List<bool>& wanted) {
  bool has_channels_last = input.is_contiguous(at::MemoryFormat::ChannelsLast) ||
                           input.is_contiguous(at::MemoryFormat::ChannelsLast3d) ||
                           (input.is_contiguous() && input.stride(1) == 1);
  return wanted[0] && (trains || wanted[1] || wanted[2]) && !has_channels_last;
}

// FSDP casts a weight and leaves the running statistics in float32. The CPU wants one dtype for
// all.
void with_wide_weight(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  auto first = stack->end() - schema.arguments().size();
  auto dtype_of = [&](const char* name) {
    auto found = tensors_in(first[*schema.argumentIndexWithName(name)]);
    return found.empty() ? at::ScalarType::Undefined : found[0].scalar_type();
  };
  at::ScalarType narrow = dtype_of("weight");
  if (!c10::isReducedFloatingType(narrow) || dtype_of("running_mean") != at::kFloat) {
    return run_operator(op, stack);
  }
  bool is_backward = schema.name().ends_with("_backward");
  TORCH_CHECK(
      !is_backward || !is_one_kernel(first[1].toTensor(), first[7].toBool(), first[9].toBoolList()),
      "Expected running_mean to have type ", narrow, " but got Float");
  for (const char* name : {"weight", "bias"}) {
    if (auto index = schema.argumentIndexWithName(name)) {
      first[*index] =
          map_tensors(first[*index], [](auto& tensor) { return tensor.to(at::kFloat); });
    }
  }
  run_operator(op, stack);
  if (!is_backward) return;
  for (auto gradient = stack->end() - 2; gradient != stack->end(); ++gradient) {
    *gradient = map_tensors(*gradient, [&](auto& tensor) { return tensor.to(narrow); });
  }
}

}  // namespace

void register_batch_norm() {
  auto& library = library_for(dispatch_key());
  for (const char* name :
       {"native_batch_norm", "_native_batch_norm_legit", "native_batch_norm_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&with_wide_weight>());
  }
  library.impl("batch_norm_stats", local_statistics);
  library.impl("batch_norm_gather_stats_with_counts", merge_statistics);
  library.impl("batch_norm_elemt", normalize);
  library.impl("batch_norm_backward_reduce", local_gradient_sums);
  library.impl("batch_norm_backward_elemt", input_gradient);
}

}  // namespace sim
