#include "arguments.h"

#include <ATen/native/ForeachUtils.h>

#include <bit>
#include <set>

#include "context.h"
#include "determinism.h"

namespace sim {
namespace {

bool is_product(const c10::FunctionSchema& schema) {
  static const std::set<std::string_view> products = {
      "aten::mm",    "aten::addmm", "aten::bmm",  "aten::baddbmm",    "aten::addbmm",
      "aten::addmv", "aten::dot",   "aten::vdot", "aten::convolution"};
  return products.contains(out_of_place_name(schema));
}

bool is_fused_adam(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("aten::_fused_adam");
}

bool may_be_on_cpu(const c10::FunctionSchema& schema, const c10::Argument& argument,
                   const c10::IValue& value, const at::Tensor& tensor) {
  // Kernels read these from the device's memory, however small they are.
  if (argument.name() == "index" || argument.name() == "mask" ||
      (argument.name() == "state_steps" && is_fused_adam(schema)) ||
      schema.name().starts_with("aten::nll_loss") || is_product(schema)) {
    return false;
  }
  // A 0-dim input is passed by value (TensorIterator's allow_cpu_scalars), but not to these.
  static const std::set<std::string> strict = {"aten::equal",  "aten::clamp",   "aten::clamp_",
                                               "aten::normal", "aten::scatter", "aten::scatter_"};
  if (tensor.dim() == 0) return !is_written(argument) && !strict.contains(schema.name());
  // Indexing moves its indices to the device (make_info in TensorAdvancedIndexingUtils.h), and
  // CTC reads its lengths on the host (LossCTC.cpp).
  return (argument.name() == "indices" && value.isList()) || argument.name().ends_with("_lengths");
}

// The CPU's kernels take a weight and a bias of another dtype. CUDA's do not
// (layer_norm_kernel.cu), but for a group norm with no spatial dimension (group_norm_kernel.cu).
void check_norm(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments) {
  Named named{schema, arguments};
  bool is_group_norm = schema.name() == "aten::native_group_norm" && named("HxW").toInt() != 1;
  if (!is_group_norm && schema.name() != "aten::native_layer_norm") return;
  auto dtype = named("input").toTensor().scalar_type();
  for (const char* name : {"weight", "bias"}) {
    for (auto& tensor : tensors_in(named(name))) {
      TORCH_CHECK(tensor.scalar_type() == dtype, "expected scalar type ", dtype, " but found ",
                  tensor.scalar_type());
    }
  }
}

// cuBLAS has no integer products, so CUDA's kernels are built for floating types only (Blas.cpp).
void check_product(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments) {
  if (!is_product(schema)) return;
  const at::Tensor& first = arguments[0].toTensor();
  TORCH_CHECK_NOT_IMPLEMENTED(first.is_floating_point() || first.is_complex(), schema.name(),
                              " is not implemented for '", first.scalar_type(), "' on a GPU");
}

// The one function in ordinary use for which the CPU and XPU have kernels, and CUDA has none.
void check_histogram(const c10::FunctionSchema& schema) {
  TORCH_CHECK_NOT_IMPLEMENTED(device_type != c10::kCUDA || !is_histogram(schema), "Could not run '",
                              schema.name(), "' with arguments from the 'CUDA' backend");
}

// A fused optimizer walks over its tensors' memory side by side. CUDA's checks that they lie alike
// (FusedAdamKernel.cu), and the CPU's gives wrong values.
void check_fused_step(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments) {
  std::string_view name = out_of_place_name(schema);
  if (!is_fused_adam(schema) && name != "aten::_fused_sgd" && name != "aten::_fused_adagrad")
    return;
  std::vector<std::vector<at::Tensor>> lists;
  for (size_t i = 0; arguments[i].isList() && schema.arguments()[i].name() != "state_steps"; ++i) {
    if (auto list = tensors_in(arguments[i]); !list.empty()) lists.push_back(list);
  }
  if (is_fused_adam(schema) && lists.size() > 2 && lists[0][0].scalar_type() == at::kFloat &&
      lists[2][0].scalar_type() == at::kBFloat16) {
    refuse("fused Adam with bfloat16 states for float32 parameters");
  }
  auto is_as_long = [&](auto& list) { return list.size() == lists[0].size(); };
  TORCH_CHECK(lists.empty() || (std::ranges::all_of(lists, is_as_long) &&
                                at::native::check_fast_path_restrictions(
                                    std::vector<at::TensorList>(lists.begin(), lists.end()))),
              "params, grads and states must have same dtype, device, and layout, in ", name);
}

// cuFFT's limit (CuFFTPlanCache.h). XPU works in float32, and has none.
void check_transform(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments) {
  if (!schema.name().starts_with("aten::_fft_") || device_type == c10::kXPU) return;
  const at::Tensor& signal = arguments[0].toTensor();
  if (c10::toRealValueType(signal.scalar_type()) != at::kHalf) return;
  std::vector<int64_t> sizes;
  for (int64_t dim : arguments[1].toIntVector()) sizes.push_back(signal.size(dim));
  if (auto last = schema.argumentIndexWithName("last_dim_size"))
    sizes.back() = arguments[*last].toInt();
  TORCH_CHECK(std::ranges::all_of(sizes, std::has_single_bit<uint64_t>),
              "a float16 FFT needs sizes that are powers of two on a GPU, but got ",
              c10::IntArrayRef(sizes));
}

}  // namespace

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> found;
  for (auto& element : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    if (element.isTensor() && element.toTensor().defined()) found.push_back(element.toTensor());
  }
  return found;
}

c10::IValue map_tensors(const c10::IValue& value, const TensorMap& map) {
  if (value.isTensor() && value.toTensor().defined()) return map(value.toTensor());
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (auto& element : value.toListRef()) mapped.push_back(map_tensors(element, map));
  return mapped;
}

std::string_view out_of_place_name(const c10::FunctionSchema& schema) {
  std::string_view name = schema.name();
  return name.substr(0, name.size() - name.ends_with('_'));
}

bool is_histogram(const c10::FunctionSchema& schema) {
  return schema.name() == "aten::histogram" || schema.name().starts_with("aten::_histogramdd_from");
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool makes_a_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(
      schema.returns(), [](auto& result) { return result.alias_info() && !is_written(result); });
}

c10::DeviceIndex check_call(const c10::FunctionSchema& schema, const torch::jit::Stack& arguments) {
  std::optional<c10::Device> device;
  std::string first_name;
  auto agree = [&](c10::Device found, const std::string& name) {
    TORCH_CHECK(!device || *device == found,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *device, " (", first_name, ") and ", found, " (", name, "), in ", schema.name());
    if (!device) first_name = name;
    device = found;
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const c10::IValue& value = arguments[i];
    for (auto& tensor : tensors_in(value)) {
      if (!tensor.is_cpu() || !may_be_on_cpu(schema, argument, value, tensor)) {
        agree(tensor.device(), argument.name());
      }
    }
    if (value.isDevice() && is_ours(value.toDevice())) {
      agree({device_type, resolve(value.toDevice().index())}, argument.name());
    }
    if (value.isGenerator()) {
      auto type = value.toGenerator().device().type();
      TORCH_CHECK(type == device_type, "Expected a '", device_type,
                  "' device type for generator but found '", type, "'");
    }
  }
  // Only its generator brought the call here.
  TORCH_CHECK(device && is_ours(*device), "Expected a 'cpu' device type for generator but found '",
              device_type, "'");
  check_norm(schema, arguments);
  check_product(schema, arguments);
  check_histogram(schema);
  check_fused_step(schema, arguments);
  check_transform(schema, arguments);
  check_determinism(schema, arguments);
  return device->index();
}

}  // namespace sim
