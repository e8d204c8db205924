#include "kernels.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_strided.h>

#include <array>
#include <atomic>

#include "../races/launches.h"
#include "../races/pinned.h"
#include "arguments.h"
#include "context.h"
#include "generator.h"
#include "memory.h"
#include "streams.h"

namespace sim {
namespace {

using torch::jit::Stack;

// Whether CUDA has an FFT in that dtype.
constexpr bool kTransformsBFloat16 = is_torch_from(2, 14);

std::atomic<uint64_t> launches = 0;

bool is_mask(const at::Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

// One call of an operator, with arguments that the CPU's kernel takes.
struct Kernel {
  BoxedKernel* function;
  c10::OperatorHandle op;
  Stack arguments;

  Stack run() const {
    BareOperators bare;
    Stack stack = arguments;
    function(op, &stack);
    return stack;
  }

  Kernel with_tensors(const TensorMap& map) const {
    Kernel changed{function, op, {}};
    for (auto& value : arguments) {
      changed.arguments.push_back(value.isGenerator() ? value.toGenerator().clone()
                                                      : map_tensors(value, map));
    }
    return changed;
  }

  // Other libraries' operators need not say whether they synchronize, and may have side effects.
  bool is_foreign() const {
    std::string_view name = op.schema().name();
    return !name.starts_with("aten::") && !name.starts_with("distparallel::");
  }

  // Whether the host needs the data to learn the result, or its shape.
  bool synchronizes() const {
    if (op.schema().name() == "aten::index") {
      return std::ranges::any_of(tensors_in(arguments[1]), is_mask);
    }
    // These check their data on the host, so that their errors are ordinary ones.
    for (const char* family : {"::_linalg_", "linalg_eig", "linalg_lstsq", "cholesky", "histc"}) {
      if (op.schema().name().find(family) != std::string::npos) return true;
    }
    if (op.schema().name() == "aten::normal" && arguments[1].isTensor()) return true;
    return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  }

  // For one that `synchronizes` here: whether it is a form with which a GPU's host goes on.
  bool spares_the_host() const {
    const c10::FunctionSchema& schema = op.schema();
    Named named{schema, arguments};
    if (named("check_errors").isBool()) return !named("check_errors").toBool();
    if (schema.name() == "aten::histc") {
      return named("min").toScalar().toDouble() != named("max").toScalar().toDouble();
    }
    return (schema.name() == "aten::repeat_interleave" && !named("output_size").isNone()) ||
           schema.name().ends_with("det");
  }

  // The results for blank inputs, unless they do not show the shapes of the real ones.
  std::optional<Stack> rehearse() const {
    if (is_foreign() || synchronizes()) return std::nullopt;
    BareOperators bare;
    Kernel blank = with_tensors([this](const at::Tensor& tensor) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
      auto zeros = at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options());
      std::fill_n(static_cast<char*>(zeros.mutable_data_ptr()), zeros.storage().nbytes(), 0);
      return op.schema().name() == "aten::multinomial" ? zeros.fill_(1) : zeros;
    });
    Stack results;
    try {
      results = blank.run();
    } catch (const std::exception&) {
      return std::nullopt;
    }
    for (size_t i = 0; i < arguments.size(); ++i) {
      auto same_size = [](auto& one, auto& other) { return one.sizes() == other.sizes(); };
      if (!std::ranges::equal(tensors_in(arguments[i]), tensors_in(blank.arguments[i]),
                              same_size)) {
        return std::nullopt;
      }
    }
    auto holds_tensors = [](auto& result) { return result.isTensor() || result.isTensorList(); };
    return std::ranges::all_of(results, holds_tensors) ? std::optional(results) : std::nullopt;
  }

  // Raises something else for an error that says nothing of a GPU. None has a type of its own.
  void explain(const c10::Error& error) const {
    const std::string &text = error.msg(), &name = op.schema().name();
    auto has = [](const std::string& whole, const char* part) {
      return whole.find(part) != whole.npos;
    };
    if (std::string_view asked = "you tried to allocate "; has(text, asked.data())) {
      host_lacks(std::atoll(text.c_str() + text.find(asked) + asked.size()), current_device());
    }
    bool is_narrow = has(text, "not implemented for 'Half'") ||
                     has(text, "not implemented for 'BFloat16'") ||
                     (has(name, "_fft_") &&
                      (has(text, "Half") || (kTransformsBFloat16 && has(text, "BFloat16"))));
    // Of torch's own, CUDA has only these in 16 bits where the CPU has not (its OpInfos).
    static constexpr std::array only_on_gpu = {"_fft_", "d_aa", "avg_pool3d", "margin_loss",
                                               "rrelu"};
    bool gpu_may_have_it =
        !name.starts_with("aten::") ||
        std::ranges::any_of(only_on_gpu, [&](auto* family) { return has(name, family); });
    if (is_narrow && gpu_may_have_it) {
      refuse(c10::str(name, " in this dtype, which the CPU lacks: ", text));
    }
  }

  // An error that the data causes, and not the shapes, is an assert inside a GPU's kernel.
  Stack run_on_device(const char* advice = "") const {
    try {
      return run();
    } catch (const c10::Error& error) {
      explain(error);
      if (op.schema().name() != "aten::_assert_async" && !rehearse()) throw;
      lose_device(c10::str("device-side assert triggered in ", op.schema().name(), ": ",
                           error.what_without_backtrace(), advice));
      check_not_lost();
      throw;
    }
  }
};

Kernel prepare(BoxedKernel* function, const c10::OperatorHandle& op, const Stack& given,
               c10::DeviceIndex device) {
  Kernel kernel{function, op, {}};
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::IValue& value = given[i];
    if (value.isGenerator() ||
        (value.isNone() && op.schema().arguments()[i].name() == "generator")) {
      auto seed = draw_seed(value.isNone() ? default_generator(device) : value.toGenerator());
      kernel.arguments.emplace_back(at::detail::createCPUGenerator(seed));
    } else if (value.isDevice()) {
      kernel.arguments.emplace_back(c10::Device(c10::kCPU));
    } else {
      kernel.arguments.push_back(map_tensors(value, on_host));
    }
  }
  return kernel;
}

// Queues a kernel to fill `results`, which the caller hands out meanwhile.
void queue(c10::Stream stream, Kernel kernel, const Stack& given, const Stack& results) {
  const c10::FunctionSchema& schema = kernel.op.schema();
  BareOperators bare;
  // A GPU reads the CPU's tensors at the launch, and the host may change them afterwards.
  auto as_launched = [](const at::Tensor& tensor) {
    if (!tensor.is_cpu()) return on_host(tensor);
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
  };
  for (size_t i = 0; i < given.size(); ++i) {
    if (!tensors_in(given[i]).empty()) kernel.arguments[i] = map_tensors(given[i], as_launched);
  }
  queue_kernel(stream, [kernel, results, &schema] {
    Stack computed = kernel.run_on_device(
        "\nThe kernel was queued, so the traceback shows a later line. "
        "SIM_LAUNCH_GRACE_MS=10000 has it run at its own.");
    BareOperators bare;
    for (size_t i = 0; i < results.size(); ++i) {
      if (is_written(schema.returns()[i])) continue;
      auto to = tensors_in(results[i]), from = tensors_in(computed[i]);
      for (size_t n = 0; n < to.size(); ++n) to[n].copy_(from.at(n));
    }
  });
}

// Indexing copies the CPU's indices to the device, and counts a mask's elements unless it only
// fills them with one number (canDispatchToMaskedFill).
bool waits_for_indices(const c10::FunctionSchema& schema, const Stack& given) {
  bool is_put = schema.name() == "aten::_index_put_impl_";
  if (!is_put && schema.name() != "aten::index") return false;
  auto indices = tensors_in(given[1]);
  bool only_fills = is_put && indices.size() == 1 && given[2].toTensor().is_cpu();
  return std::ranges::any_of(
      indices, [&](auto& index) { return index.is_cpu() || (is_mask(index) && !only_fills); });
}

// A GPU reads the CPU's tensors at the launch, and fills the results after any wait.
void note_launch(c10::Stream stream, const c10::FunctionSchema& schema, const Stack& given,
                 c10::ArrayRef<c10::IValue> results, bool host_waits) {
  if (!is_watching()) return;
  Touches on_device = touches_of(schema, given);
  auto on_cpu = std::ranges::partition(on_device, [](auto& touch) { return !touch.is_on_cpu(); });
  note_host_use(schema.name(), Touches(on_cpu.begin(), on_cpu.end()));
  on_device.erase(on_cpu.begin(), on_cpu.end());
  if (host_waits) {
    note_kernel(stream, schema.name(), std::exchange(on_device, {}));
    note_host_wait(past_of(stream));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (is_written(schema.returns()[i])) continue;
    add_touches(on_device, results[i], true);
  }
  note_kernel(stream, schema.name(), on_device);
}

// The argument that an in-place or `out=` operator gives back.
const c10::IValue& aliased(const c10::FunctionSchema& schema, const c10::Argument& result,
                           const Stack& given) {
  auto found = std::ranges::find_if(schema.arguments(), [&](auto& argument) {
    return argument.alias_info() && *argument.alias_info() == *result.alias_info();
  });
  return given.at(found - schema.arguments().begin());
}

}  // namespace

void call_cpu_kernel(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

uint64_t launch_count() { return launches; }

void count_launch() { ++launches; }

void run_operator(const c10::OperatorHandle& op, Stack* stack) {
  run_with(call_cpu_kernel, op, stack);
}

void run_with(BoxedKernel* function, const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Stack given = torch::jit::pop(*stack, schema.arguments().size());
  c10::DeviceIndex device = check_call(schema, given);
  // A compiled library has other kernels in its build for a GPU. Python's are all that there are.
  TORCH_CHECK_NOT_IMPLEMENTED(
      device_type == c10::kPrivateUse1 || op.debug().find(".py:") == std::string::npos,
      "Could not run '", schema.name(), "' with arguments from the '", device_label(),
      "' backend: it has no kernel for that device");
  if (function == call_cpu_kernel && !op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
    refuse(c10::toString(op.operator_name()) + ", which has no CPU kernel");
  }
  count_launch();
  c10::Stream stream = current_stream(device);
  Kernel kernel = prepare(function, op, given, device);

  std::optional<Stack> results;
  if (waits_for_indices(schema, given)) synchronize(stream);
  bool synchronizes = kernel.synchronizes();
  if (!synchronizes && !kernel.is_foreign() && !catch_up(stream)) results = kernel.rehearse();
  if (results) {
    queue(stream, kernel, given, *results);
  } else {
    drain(stream);
    results = kernel.run_on_device();
    for (size_t i = 0; i < given.size(); ++i) {
      if (!is_written(schema.arguments()[i])) continue;
      auto tensors = tensors_in(given[i]), twins = tensors_in(kernel.arguments[i]);
      for (size_t n = 0; n < tensors.size(); ++n) follow(tensors[n], twins[n]);
    }
  }
  auto to_device = [&](const at::Tensor& tensor) { return adopt(tensor, device); };
  for (size_t i = 0; i < results->size(); ++i) {
    const c10::Argument& result = schema.returns()[i];
    stack->push_back(is_written(result) ? aliased(schema, result, given)
                                        : map_tensors((*results)[i], to_device));
  }
  note_launch(stream, schema, given, torch::jit::last(*stack, results->size()),
              synchronizes && !kernel.spares_the_host());
}

}  // namespace sim
