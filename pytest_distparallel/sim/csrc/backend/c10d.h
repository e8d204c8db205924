// What c10d needs for CUDA or XPU, and torch has only in its libraries for them.
#pragma once

namespace simccl {

void complete_c10d();

}  // namespace simccl
