// Each collective as one exchange among all ranks. Tensors here are buffers on the host.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "exchange.h"

namespace simccl {

using Buffers = std::vector<at::Tensor>;

// Sends `inputs[r]` to each rank r and receives `outputs[r]` from it, unless that is undefined.
Exchange all_to_all(const std::string& call, const Buffers& inputs, const Buffers& outputs);

// Sends `inputs[r]` to each rank r, and reduces what arrives into `output`, if that is defined.
Exchange reduce_to(const std::string& call, const Buffers& inputs, const at::Tensor& output,
                   const c10d::ReduceOp& op);

}  // namespace simccl
