// Which bytes an operator reads and writes.
#pragma once

#include <ATen/core/function_schema.h>

#include "regions.h"

namespace sim {

struct Touch {
  c10::Storage storage;
  Region region;
  bool writes;
  c10::ScalarType dtype;
  // It uses only the elements at some indices.
  bool picks = false;

  bool is_on_cpu() const { return storage.device_type() == c10::kCPU; }
};

using Touches = c10::SmallVector<Touch, 4>;

// Adds nothing for a tensor with no memory of its own.
void add_touch(Touches& touches, const at::Tensor& tensor, bool writes, bool picks = false);
void add_touches(Touches& touches, const c10::IValue& value, bool writes, bool picks = false);
// For an operator with a kernel of its own. Its new results are not among them.
Touches touches_of(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);

}  // namespace sim
