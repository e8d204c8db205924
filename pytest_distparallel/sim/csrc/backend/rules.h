// What NCCL and torch's ProcessGroupNCCL refuse. Each rule names the function that has it there,
// in torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp unless it says otherwise, and follows
// c10d/nccl2 where that is installed. The messages begin with torch's own, so that a test that
// expects one passes on both.
#pragma once

#include <ATen/core/Tensor.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

namespace simccl {

using Tensors = std::vector<at::Tensor>;

// MULTI_DEVICE_ERROR_MSG
const at::Tensor& only(const Tensors& tensors);
// allreduce, broadcast and reduce, which alone take complex tensors.
at::Tensor as_real(const at::Tensor& tensor, const c10d::ReduceOp& op = c10d::ReduceOp::SUM);

// check_gpu_single_tensor
void check_on_device(const at::Tensor& tensor);
void check_contiguous(const at::Tensor& tensor);
void check_transferable(const at::Tensor& tensor);
// check_gpu_tensors_same_device
void check_coalesced(const Tensors& tensors);

// getNcclDataType
void check_dtype(const at::Tensor& tensor);
// to_nccl_data_type in torch/csrc/cuda/nccl.cpp, for gather, scatter and all-to-all.
void check_convertible(const at::Tensor& tensor);
// getNcclReduceOp and isUnsupportedFloat8
void check_reduction(const at::Tensor& tensor, const c10d::ReduceOp& op);

// _allgather_base and _reduce_scatter_base
void check_parts(const at::Tensor& whole, const at::Tensor& part, int group_size);
// assertTypeAndSizesMatch in gather and scatter, and the length of any list of one tensor a rank.
void check_list(const Tensors& tensors, int group_size, const at::Tensor* like = nullptr);
// ArgsCheck in NCCL's src/misc/argcheck.cc
void check_rank(int64_t rank, int group_size);

// The rewritten backend's checks of the tensors that it hands NCCL beside one another.
void check_beside(const Tensors& tensors, const at::Tensor& other);

// Where ProcessGroupNCCL has no check, it hands NCCL a pointer and a count: strides are ignored.
// Its rewrite checks every tensor (ensureTensorContiguous).
void check_or_ignore_strides(const at::Tensor& tensor, const char* call);
// Both take channels_last as contiguous, and move its bytes as they lie.
void warn_if_orders_differ(const Tensors& tensors, const at::Tensor& other, const char* call);

}  // namespace simccl
