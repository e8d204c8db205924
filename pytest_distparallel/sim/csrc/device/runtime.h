// Makes the device known to torch.
#pragma once

namespace sim {

void register_device();

}  // namespace sim
