#include "algorithms.h"

#include <ATen/ATen.h>

#include "../device/memory.h"
#include "release.h"

namespace simccl {
namespace {

using c10d::ReduceOp;

at::Tensor combine(const at::Tensor& one, const at::Tensor& other, ReduceOp::RedOpType op) {
  if (op == ReduceOp::MIN) return at::minimum(one, other);
  if (op == ReduceOp::MAX) return at::maximum(one, other);
  // For bool these are OR and AND, which getNcclReduceOp arranges too.
  return op == ReduceOp::PRODUCT ? one * other : one + other;
}

// Rounds to the tensors' own dtype after each step, as a ring does (NCCL's reduce_kernel.h). The
// ranks' order is fixed, so that all get the same bits.
at::Tensor reduce_parts(const Buffers& parts, ReduceOp::RedOpType op, const at::Tensor& factor) {
  at::ScalarType dtype = parts[0].scalar_type();
  at::ScalarType working = c10::isFloat8Type(dtype) ? at::kFloat : dtype;
  at::Tensor total;
  for (auto& part : parts) {
    at::Tensor term = factor.defined() ? part.to(working) * factor.to(working) : part.to(working);
    total = (total.defined() ? combine(total, term, op) : term).to(dtype).to(working);
  }
  if (op != ReduceOp::AVG || factor.defined()) return total;
  return total.is_floating_point() ? total / std::ssize(parts)
                                   : total.div(std::ssize(parts), "trunc");
}

// AVG scales floats first, and divides integers last (hostToDevRedOp in NCCL's enqueue.cc).
// oneCCL divides both last.
at::Tensor factor_of(const ReduceOp& op, const at::Tensor& output, size_t group_size) {
  if (op == ReduceOp::AVG && output.is_floating_point() && !is_xccl()) {
    return at::scalar_tensor(1.0 / group_size, at::kDouble);
  }
  if (op != ReduceOp::PREMUL_SUM) return {};
  auto& given = static_cast<const c10d::PreMulSumSupplement&>(*op.supplement_);
#if TORCH_VERSION_MINOR < 14
  // unpackPreMulSum stores a float, of which NCCL reads the first two bytes (pytorch#190745).
  if (output.scalar_type() == at::kBFloat16 && !given.tensor_factor.defined() && !is_xccl()) {
    TORCH_WARN("simccl: as on NCCL before torch 2.14, PREMUL_SUM misreads a bfloat16 factor");
    return at::full({1}, given.double_factor, at::kFloat).view(at::kBFloat16)[0];
  }
#endif
  return given.tensor_factor.defined() ? buffer_of(given.tensor_factor)
                                       : at::scalar_tensor(given.double_factor, at::kDouble);
}

}  // namespace

Exchange all_to_all(const std::string& call, const Buffers& inputs, const Buffers& outputs) {
  Exchange exchange;
  for (int rank = 0; rank < std::ssize(inputs); ++rank) {
    if (inputs[rank].defined()) exchange.sends.push_back({rank, inputs[rank], call});
  }
  for (int rank = 0; rank < std::ssize(outputs); ++rank) {
    if (outputs[rank].defined()) exchange.receives.push_back({rank, outputs[rank], call});
  }
  return exchange;
}

Exchange reduce_to(const std::string& call, const Buffers& inputs, const at::Tensor& output,
                   const ReduceOp& op) {
  static const char* names[] = {"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
  auto sample = std::ranges::find_if(inputs, &at::Tensor::defined);
  std::string described = c10::str(call, " ", names[op.op_], " ", sample->scalar_type());
  if (!output.defined()) return all_to_all(described, inputs, {});
  sim::BareOperators bare;
  Buffers parts;
  for (size_t rank = 0; rank < inputs.size(); ++rank) parts.push_back(at::empty_like(output));
  Exchange exchange = all_to_all(described, inputs, parts);
  exchange.after.push_back([=, op = op.op_, factor = factor_of(op, output, parts.size())] {
    output.copy_(reduce_parts(parts, op, factor));
  });
  return exchange;
}

}  // namespace simccl
