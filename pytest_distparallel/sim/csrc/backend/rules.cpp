#include "rules.h"

#include <ATen/ops/view_as_real.h>

#include <algorithm>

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

bool has_nccl_type(const at::Tensor& tensor) {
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
  TORCH_CHECK_VALUE(tensor.is_privateuseone() && tensor.layout() == c10::kStrided,
                    "Tensors must be sim and dense, but one is on ", tensor.device());
}

void check_contiguous(const at::Tensor& tensor) {
  check_on_device(tensor);
  TORCH_CHECK_VALUE(tensor.is_contiguous(tensor.suggest_memory_format()),
                    "Tensors must be contiguous");
}

void check_transferable(const at::Tensor& tensor) {
  check_on_device(tensor);
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(),
                    "Tensors for P2P must be non-overlapping and dense");
  if (!tensor.is_contiguous(tensor.suggest_memory_format())) warn_if_strided(tensor, "a transfer");
}

void check_coalesced(const Tensors& tensors) {
  TORCH_CHECK_VALUE(!tensors.empty(), "Tensor list must be nonempty");
  for (auto& tensor : tensors) {
    check_on_device(tensor);
    TORCH_CHECK_TYPE(tensor.dtype() == tensors[0].dtype(), "Tensors must have identical type");
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(),
                      "Tensors must be non-overlapping and dense");
  }
}

void check_dtype(const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(
      has_nccl_type(tensor),
      "Input tensor data type is not supported for NCCL process group: ", tensor.scalar_type());
}

void check_convertible(const at::Tensor& tensor) {
  TORCH_CHECK(has_nccl_type(tensor), "Unconvertible NCCL type ", tensor.scalar_type());
}

void check_reduction(const at::Tensor& tensor, const ReduceOp& op) {
  TORCH_CHECK(!is_foreign_float8(tensor), "Unsupported Float8 type for NCCL reduction");
  check_dtype(tensor);
  TORCH_CHECK_VALUE(op != ReduceOp::BAND, "Cannot use ReduceOp.BAND with NCCL");
  TORCH_CHECK_VALUE(op != ReduceOp::BOR, "Cannot use ReduceOp.BOR with NCCL");
  TORCH_CHECK_VALUE(op != ReduceOp::BXOR, "Cannot use ReduceOp.BXOR with NCCL");
  TORCH_CHECK_TYPE(op != ReduceOp::AVG || tensor.scalar_type() != at::kBool,
                   "Cannot use ReduceOp.AVG with boolean inputs");
  TORCH_CHECK_TYPE(op != ReduceOp::PREMUL_SUM || is_wide_float(tensor),
                   "PreMulSum Data type must be half, float, bfloat16 or double");
  TORCH_CHECK_VALUE(op != ReduceOp::PREMUL_SUM || op.supplement_, "PREMUL_SUM needs its factor");
}

void check_parts(const at::Tensor& whole, const at::Tensor& part, int group_size) {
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

void warn_if_strided(const at::Tensor& tensor, const char* call) {
  if (tensor.is_contiguous()) return;
  TORCH_WARN("simccl: as on NCCL, ", call, " ignores strides, and this tensor of shape ",
             tensor.sizes(), " has strides ", tensor.strides());
}

}  // namespace simccl
