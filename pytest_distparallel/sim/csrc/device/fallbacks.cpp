// Leads every operator to the CPU's kernel or to a refusal, and none to a real GPU's.
#include "arguments.h"
#include "identity.h"
#include "kernels.h"

namespace sim {
namespace {

using Key = c10::DispatchKey;

// These pick a library by the device, and have none for ours.
bool is_convolution(const std::string& name) {
  return name == "aten::convolution" || name == "aten::_convolution" ||
         name == "aten::convolution_backward";
}

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack*) {
  refuse("sparse, nested or quantized tensors, as in " + op.schema().name());
}

template <BoxedKernel* kernel>
void lead(const c10::OperatorHandle& op, torch::Library& library) {
  library.impl(c10::toString(op.operator_name()).c_str(),
               torch::CppFunction::makeFromBoxedFunction<kernel>());
}

}  // namespace

void register_fallbacks() {
  auto& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorHandle> operators;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op) operators.push_back(*op);
  }
  auto &dense = library_for(dispatch_key()), &autograd = library_for(autograd_key());
  for (auto& op : operators) {
    if (op.hasKernelForDispatchKey(Key::CPU) || is_convolution(op.schema().name())) {
      if (makes_a_view(op.schema())) {
        lead<call_cpu_kernel>(op, dense);
      } else if (op.hasComputedKernelForDispatchKey(dispatch_key())) {
        // torch's composite would come before the fallback, and is slower than the CPU's kernel.
        lead<run_operator>(op, dense);
      }
    } else if (op.hasKernelForDispatchKey(dispatch_key())) {
      // A build for CUDA has this kernel. We do as a build without it would.
      bool has_composite = op.hasComputedKernelForDispatchKey(Key::CPU);
      has_composite ? lead<call_cpu_kernel>(op, dense) : lead<run_operator>(op, dense);
      // RMSNorm stays fused, and so keeps its own derivative (composites.cpp).
      if (op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
          op.schema().name() != "aten::_fused_rms_norm") {
        lead<call_cpu_kernel>(op, autograd);
      }
    }
  }
  library_for(dispatch_key(), "_")
      .fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());

  for (Key layout : {Key::Sparse, Key::SparseCsr, Key::NestedTensor, Key::Quantized}) {
    auto backend = c10::toBackendComponent(dispatch_key());
    Key key = c10::toRuntimePerBackendFunctionalityKey(layout, backend);
    auto& library = library_for(key);
    for (auto& op : operators) {
      if (op.hasKernelForDispatchKey(key)) lead<refuse_layout>(op, library);
    }
    library_for(key, "_").fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
  }
}

}  // namespace sim
