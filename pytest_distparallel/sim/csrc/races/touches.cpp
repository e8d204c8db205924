#include "touches.h"

#include <unordered_set>

#include "../device/arguments.h"
#include "../device/memory.h"

namespace sim {
namespace {

using namespace std::string_view_literals;
using Arguments = c10::ArrayRef<c10::IValue>;

// They use the elements of their first argument that an index or a mask names.
bool picks_elements(const c10::FunctionSchema& schema) {
  static const std::unordered_set<std::string_view> names = {"aten::index",
                                                             "aten::index_select",
                                                             "aten::gather",
                                                             "aten::take",
                                                             "aten::masked_select",
                                                             "aten::_embedding_bag",
                                                             "aten::index_copy_",
                                                             "aten::index_add_",
                                                             "aten::index_fill_",
                                                             "aten::index_reduce_",
                                                             "aten::_index_put_impl_",
                                                             "aten::scatter_",
                                                             "aten::scatter_add_",
                                                             "aten::scatter_reduce_",
                                                             "aten::put_",
                                                             "aten::masked_fill_",
                                                             "aten::masked_scatter_",
                                                             "aten::embedding_renorm_",
                                                             "aten::_embedding_bag_forward_only"};
  return names.contains(schema.name());
}

bool needs_only_shape(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  std::string_view name = schema.name();
  return name.ends_with("_backward") && argument.name() == "self" &&
         (name.find("pool") != name.npos || name.find("_pad") != name.npos);
}

// Two families of schemas do not tell the truth.
bool writes(const c10::FunctionSchema& schema, const c10::Argument& argument, Arguments given) {
  Named named{schema, given};
  if (schema.name() == "aten::native_batch_norm"sv && argument.name().starts_with("running_")) {
    return named("training").toBool();
  }
  if (argument.name() == "grads"sv && schema.name().starts_with("aten::_fused_")) {
    return !tensors_in(named("grad_scale")).empty();
  }
  return is_written(argument);
}

// What narrow_copy reads: the one copy of a view that has a kernel of its own.
at::Tensor narrowed(Arguments given) {
  BareOperators bare;
  return given[0].toTensor().narrow(given[1].toInt(), given[2].toInt(), given[3].toInt());
}

}  // namespace

void add_touch(Touches& touches, const at::Tensor& tensor, bool writes, bool picks) {
  if (!tensor.defined() || tensor.key_set().has(c10::DispatchKey::Python)) return;
  if (!tensor.has_storage() || tensor.is_nested() || tensor.numel() == 0) return;
  touches.push_back({tensor.storage(), Region::of(tensor), writes, tensor.scalar_type(), picks});
}

void add_touches(Touches& touches, const c10::IValue& value, bool writes, bool picks) {
  for (auto& element : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    if (element.isTensor()) add_touch(touches, element.toTensor(), writes, picks);
  }
}

Touches touches_of(const c10::FunctionSchema& schema, Arguments arguments) {
  Touches touches;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const c10::IValue& value = arguments[i];
    if (!(value.isTensor() || value.isList()) || needs_only_shape(schema, argument)) continue;
    if (i == 0 && schema.name() == "aten::narrow_copy"sv) {
      add_touch(touches, narrowed(arguments), false);
    } else {
      add_touches(touches, value, writes(schema, argument, arguments),
                  i == 0 && picks_elements(schema));
    }
  }
  return touches;
}

}  // namespace sim
