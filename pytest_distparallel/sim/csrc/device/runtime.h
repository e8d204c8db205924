// Makes the device known to torch.
#pragma once

#include <string>

namespace sim {

// `type` is "sim", "cuda" or "xpu".
void register_device(const std::string& type);

}  // namespace sim
