#include "rules.h"

#include <ATen/ops/view_as_real.h>

#include <algorithm>

#include "release.h"

namespace simccl {
namespace {

using c10d::ReduceOp;

bool is_among(const at::Tensor& tensor, std::initializer_list<at::ScalarType> dtypes) {
  return std::ranges::count(dtypes, tensor.scalar_type());
}

bool is_wide_float(const at::Tensor& tensor) {
  return is_among(tensor, {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble});
}

// NCCL has no such types, and moves them as bytes.
bool is_foreign_float8(const at::Tensor& tensor) {
  return is_among(tensor, {at::kFloat8_e4m3fnuz, at::kFloat8_e5m2fnuz});
}

bool is_float4(const at::Tensor& tensor) { return is_among(tensor, {at::kFloat4_e2m1fn_x2}); }

bool is_packed(const at::Tensor& tensor) {
  return tensor.is_contiguous(tensor.suggest_memory_format());
}

bool has_nccl_type(const at::Tensor& tensor) {
  if (is_float4(tensor)) return is_rewritten();
  return is_wide_float(tensor) || is_foreign_float8(tensor) ||
         is_among(tensor, {at::kBool, at::kByte, at::kChar, at::kInt, at::kLong, at::kFloat8_e4m3fn,
                           at::kFloat8_e5m2});
}

}  // namespace

const at::Tensor& only(const Tensors& tensors) {
  TORCH_CHECK(tensors.size() == 1, "Expecting one tensor only but got multiple");
  return tensors[0];
}

at::Tensor as_real(const at::Tensor& tensor, const ReduceOp& op) {
  if (!tensor.is_complex()) return tensor;
  TORCH_CHECK(c10d::isComplexViewAsRealAllowed(op),
              "simccl does not support this reduction on complex tensors");
  return at::view_as_real(tensor);
}

void check_on_device(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(sim::is_ours(tensor.device()) && tensor.layout() == c10::kStrided,
                    "Tensors must be ", sim::device_label(), " and dense, but one is on ",
                    tensor.device());
}

void check_contiguous(const at::Tensor& tensor) {
  check_on_device(tensor);
  TORCH_CHECK_VALUE(is_packed(tensor), "Tensors must be contiguous");
}

void check_transferable(const at::Tensor& tensor) {
  if (is_rewritten()) return check_contiguous(tensor);
  check_on_device(tensor);
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(),
                    "Tensors for P2P must be non-overlapping and dense");
  check_or_ignore_strides(tensor, "a transfer");
}

void check_coalesced(const Tensors& tensors) {
  TORCH_CHECK_VALUE(!tensors.empty(), "Tensor list must be nonempty");
  // The rewrite makes one all-reduce of each, so their dtypes may differ.
  if (is_rewritten()) {
    std::ranges::for_each(tensors, check_contiguous);
    return;
  }
  for (auto& tensor : tensors) {
    check_on_device(tensor);
    TORCH_CHECK_TYPE(tensor.dtype() == tensors[0].dtype(), "Tensors must have identical type");
    if (tensor.is_non_overlapping_and_dense()) continue;
    TORCH_CHECK_VALUE(is_xccl(), "Tensors must be non-overlapping and dense");
    check_or_ignore_strides(tensor, "all_reduce_coalesced");
  }
}

void check_dtype(const at::Tensor& tensor) {
  TORCH_CHECK(!is_rewritten() || has_nccl_type(tensor),
              "Unsupported tensor data type for NCCL: ", tensor.scalar_type());
  TORCH_CHECK_TYPE(has_nccl_type(tensor), "Input tensor data type is not supported for ",
                   library_label(), " process group: ", tensor.scalar_type());
}

void check_convertible(const at::Tensor& tensor) {
  if (is_rewritten() || is_xccl()) return check_dtype(tensor);
  TORCH_CHECK(has_nccl_type(tensor), "Unconvertible NCCL type ", tensor.scalar_type());
}

void check_reduction(const at::Tensor& tensor, const ReduceOp& op) {
  TORCH_CHECK(!is_xccl() || !c10::isFloat8Type(tensor.scalar_type()),
              "Float8 dtypes are not currently supported for XCCL reductions");
  TORCH_CHECK(!is_foreign_float8(tensor), "Unsupported Float8 type for NCCL reduction");
  check_dtype(tensor);
  TORCH_CHECK(!is_float4(tensor), "Unsupported Float4 type for NCCL reduction");
  TORCH_CHECK_VALUE(op != ReduceOp::BAND, "Cannot use ReduceOp.BAND with ", library_label());
  TORCH_CHECK_VALUE(op != ReduceOp::BOR, "Cannot use ReduceOp.BOR with ", library_label());
  TORCH_CHECK_VALUE(op != ReduceOp::BXOR, "Cannot use ReduceOp.BXOR with ", library_label());
  TORCH_CHECK_TYPE(op != ReduceOp::AVG || tensor.scalar_type() != at::kBool,
                   "Cannot use ReduceOp.AVG with boolean inputs");
  TORCH_CHECK_TYPE(op != ReduceOp::PREMUL_SUM || is_wide_float(tensor),
                   "PreMulSum Data type must be half, float, bfloat16 or double");
  TORCH_CHECK_VALUE(op != ReduceOp::PREMUL_SUM || op.supplement_, "PREMUL_SUM needs its factor");
  if (op == ReduceOp::PREMUL_SUM && is_rewritten()) {
    auto& factor = static_cast<const c10d::PreMulSumSupplement&>(*op.supplement_).tensor_factor;
    TORCH_CHECK(!factor.defined() || factor.dtype() == tensor.dtype(),
                "PreMulSum factor type must match input data type");
  }
}

void check_parts(const at::Tensor& whole, const at::Tensor& part, int group_size) {
  if (is_rewritten()) {
    check_beside({whole}, part);
    TORCH_CHECK(whole.numel() == part.numel() * group_size,
                "the larger tensor's size must be "
                "the smaller's times the group's, but ",
                whole.numel(), " is not ", group_size, " x ", part.numel());
  }
  TORCH_CHECK_TYPE(whole.dtype() == part.dtype(),
                   "output tensor must have the same type as input tensor");
  TORCH_CHECK_VALUE(
      whole.numel() == part.numel() * group_size,
      "the larger tensor's size must be equal to world_size times the smaller's, but ",
      whole.numel(), " is not ", group_size, " x ", part.numel());
}

void check_list(const Tensors& tensors, int group_size, const at::Tensor* like) {
  TORCH_CHECK_VALUE(std::ssize(tensors) == group_size, "Incorrect list size ", tensors.size(),
                    ": it should be ", group_size, ", same as size of the process group");
  for (auto& tensor : like ? tensors : Tensors()) {
    TORCH_CHECK_VALUE(tensor.dtype() == like->dtype() && tensor.sizes() == like->sizes(),
                      "Expected ", like->dtype(), like->sizes(), " in the list, but got ",
                      tensor.dtype(), tensor.sizes());
  }
}

void check_rank(int64_t rank, int group_size) {
  TORCH_CHECK_VALUE(0 <= rank && rank < group_size, "invalid rank ", rank, " in a group of ",
                    group_size);
}

void check_beside(const Tensors& tensors, const at::Tensor& other) {
  check_contiguous(other);
  for (auto& tensor : tensors) {
    check_contiguous(tensor);
    TORCH_CHECK_TYPE(tensor.dtype() == other.dtype(), "Tensors must have identical type");
  }
}

void check_or_ignore_strides(const at::Tensor& tensor, const char* call) {
  if (is_rewritten()) return check_contiguous(tensor);
  if (is_packed(tensor)) return;
  TORCH_WARN("simccl: as on ", library_label(), ", ", call,
             " ignores strides, and this tensor of shape ", tensor.sizes(), " has strides ",
             tensor.strides());
}

void warn_if_orders_differ(const Tensors& tensors, const at::Tensor& other, const char* call) {
  auto differs = [&](auto& t) { return t.numel() && t.is_contiguous() != other.is_contiguous(); };
  if (!other.numel() || std::ranges::none_of(tensors, differs)) return;
  TORCH_WARN("simccl: as on ", library_label(), ", ", call,
             " ignores that its tensors differ in memory format");
}

}  // namespace simccl
