// These are the callers of alertNotDeterministic in torch's builds for CUDA and in torch-xpu-ops.
// The list in torch's docstring names more, such as cumsum, which have since become deterministic.
#include "determinism.h"

#include <ATen/Context.h>
#include <ATen/core/Reduction.h>

#include <set>

#include "arguments.h"
#include "identity.h"

namespace sim {
namespace {

constexpr int64_t kEmbeddingBagMax = 2;

bool has_arbitrary_order(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments) {
  static const std::set<std::string_view> always = {"aten::avg_pool3d_backward",
                                                    "aten::_adaptive_avg_pool2d_backward",
                                                    "aten::_adaptive_avg_pool3d_backward",
                                                    "aten::adaptive_max_pool2d_backward",
                                                    "aten::fractional_max_pool2d_backward",
                                                    "aten::fractional_max_pool3d_backward",
                                                    "aten::grid_sampler_2d_backward",
                                                    "aten::grid_sampler_3d_backward",
                                                    "aten::reflection_pad1d_backward",
                                                    "aten::reflection_pad3d_backward",
                                                    "aten::upsample_linear1d_backward",
                                                    "aten::upsample_bicubic2d_backward",
                                                    "aten::upsample_trilinear3d_backward",
                                                    "aten::_upsample_bilinear2d_aa_backward",
                                                    "aten::_upsample_bicubic2d_aa_backward",
                                                    "aten::index_reduce"};
  std::string_view name = out_of_place_name(schema);
  Named named{schema, arguments};
  bool is_xpu = device_type == c10::kXPU;
  if (name == "aten::upsample_bilinear2d_backward" || name == "aten::_ctc_loss_backward" ||
      ((name == "aten::median" || name == "aten::nanmedian") && named("dim").isInt())) {
    return is_xpu || !is_torch_from(2, 16);
  }
  // torch.nn.functional can go round these for a GPU, but does not know `sim` as one.
  if (name == "aten::max_pool3d_with_indices_backward" ||
      (name.starts_with("aten::replication_pad") && name.ends_with("_backward"))) {
    return device_type != c10::kPrivateUse1;
  }
  if (name == "aten::kthvalue" || is_histogram(schema)) return is_xpu;
  if (name == "aten::nll_loss2d_forward") return named("reduction").toInt() != at::Reduction::None;
  if (name == "aten::_embedding_bag_backward") return named("mode") == kEmbeddingBagMax;
  if (name == "aten::histc") return named("self").toTensor().is_floating_point();
  if (name == "aten::bincount") return !tensors_in(named("weights")).empty();
  // The CPU's kernel refuses the other case itself.
  if (name == "aten::put") return named("accumulate").toBool();
  if (name == "aten::scatter_reduce") return named("reduce") == "prod";
  if (name == "aten::scatter") return named("src").isTensor() && named("reduce") == "multiply";
  return always.contains(name);
}

}  // namespace

void check_determinism(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments) {
  if (at::globalContext().deterministicAlgorithms() && has_arbitrary_order(schema, arguments))
    at::globalContext().alertNotDeterministic(schema.name());
}

}  // namespace sim
