// torch has two NCCL backends: ProcessGroupNCCL, and its rewrite in c10d/nccl2. simccl follows the
// one that "nccl" stands for in the installed release (_register_builtin_nccl_backend). For XPU it
// follows ProcessGroupXCCL in torch-xpu-ops, which is close to the old one.
#pragma once

#include <torch/version.h>

#include <cstdlib>
#include <string_view>

#include "../device/identity.h"

namespace simccl {

using sim::is_torch_from;

constexpr bool kIsRewrittenByDefault = is_torch_from(2, 15);

inline bool is_xccl() { return sim::device_type == c10::kXPU; }

// The library whose rules these are, as errors spell it.
inline const char* library_label() { return is_xccl() ? "XCCL" : "NCCL"; }

inline bool is_rewritten() {
  static const bool answer = [] {
    if (is_xccl()) return false;
    // Only 2.14 and 2.15 have both backends.
    if (!is_torch_from(2, 14) || is_torch_from(2, 16)) return kIsRewrittenByDefault;
    const char* given = std::getenv("TORCH_DIST_USE_NCCL2");
    std::string_view choice = given ? given : "";
    return kIsRewrittenByDefault ? choice != "0" : choice == "1";
  }();
  return answer;
}

// Whether a group that is given no device picks one as it is made (_nccl2_device).
inline bool binds_itself() { return is_rewritten() && is_torch_from(2, 15); }

inline std::string backend_name() {
  return sim::by_type<std::string>("simccl", "nccl", "xccl") + (is_rewritten() ? "2" : "");
}

}  // namespace simccl
