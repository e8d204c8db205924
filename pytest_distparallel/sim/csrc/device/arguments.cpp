#include "arguments.h"

#include <set>

#include "context.h"

namespace sim {
namespace {

bool is_product(const c10::FunctionSchema& schema) {
  static const std::set<std::string_view> products = {
      "aten::mm",    "aten::addmm", "aten::bmm",  "aten::baddbmm",    "aten::addbmm",
      "aten::addmv", "aten::dot",   "aten::vdot", "aten::convolution"};
  return products.contains(out_of_place_name(schema));
}

bool may_be_on_cpu(const c10::FunctionSchema& schema, const c10::Argument& argument,
                   const c10::IValue& value, const at::Tensor& tensor) {
  // Kernels read these from the device's memory, however small they are.
  if (argument.name() == "index" || argument.name() == "mask" ||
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
  auto named = [&](const char* name) { return arguments[*schema.argumentIndexWithName(name)]; };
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

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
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
  return device->index();
}

}  // namespace sim
