// Autocast with CUDA's policies, from the lists of operators that torch keeps for them.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "arguments.h"
#include "identity.h"
#include "kernels.h"

namespace sim {
namespace {

enum class Policy { kLowerPrecision, kFloat, kFloatResult, kWidest };

bool is_cast(const at::Tensor& tensor) { return at::autocast::is_eligible(tensor, device_type); }

at::ScalarType dtype_for(Policy policy, c10::ArrayRef<c10::IValue> arguments) {
  if (policy == Policy::kFloat) return at::kFloat;
  for (auto& value : policy == Policy::kWidest ? arguments : arguments.slice(0, 0)) {
    for (auto& tensor : tensors_in(value)) {
      if (is_cast(tensor) && tensor.scalar_type() == at::kFloat) return at::kFloat;
    }
  }
  return at::autocast::get_autocast_dtype(device_type);
}

template <Policy policy>
void call_with_casts(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  size_t count = op.schema().arguments().size();
  auto arguments = stack->end() - count;
  if (policy == Policy::kFloatResult) {
    c10::IValue& dtype = arguments[*op.schema().argumentIndexWithName("dtype")];
    if (dtype.isNone() && is_cast(arguments->toTensor())) dtype = at::kFloat;
  } else {
    at::ScalarType dtype = dtype_for(policy, torch::jit::last(*stack, count));
    auto cast = [&](const at::Tensor& t) {
      return at::autocast::cached_cast(dtype, t, device_type);
    };
    for (size_t i = 0; i < count; ++i) arguments[i] = map_tensors(arguments[i], cast);
  }
  op.callBoxed(stack);
}

template <Policy policy>
void apply(torch::Library& library, const std::vector<const char*>& operators) {
  for (const char* name : operators) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&call_with_casts<policy>>());
  }
}

void refuse_unsafe(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK(false, op.schema().name(), " is unsafe to autocast: use the form that takes logits");
}

}  // namespace

#define SIM_OPERATOR(name, ...) #name __VA_OPT__("." #__VA_ARGS__),

void register_autocast() {
  auto& library = library_for(c10::DispatchKey::AutocastPrivateUse1);
  apply<Policy::kLowerPrecision>(library, {AT_FORALL_LOWER_PRECISION_FP(SIM_OPERATOR)});
  apply<Policy::kFloat>(library, {AT_FORALL_FP32(SIM_OPERATOR)});
  apply<Policy::kFloat>(library, {"norm.Scalar", "norm.ScalarOpt_dim"});
  apply<Policy::kFloatResult>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(SIM_OPERATOR)});
  apply<Policy::kWidest>(library, {AT_FORALL_PROMOTE(SIM_OPERATOR)});
  library.impl("binary_cross_entropy", torch::CppFunction::makeFromBoxedFunction<&refuse_unsafe>());
  library_for(c10::DispatchKey::AutocastPrivateUse1, "_")
      .fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace sim
