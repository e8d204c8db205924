// Each call: ProcessGroupNCCL's checks in its order, and then the exchange that does the work.
#include "../device/context.h"
#include "../device/memory.h"
#include "backend.h"

namespace simccl {
namespace {

Buffers buffers_of(const Tensors& tensors, const char* call) {
  Buffers buffers;
  for (auto& tensor : tensors) {
    check_or_ignore_strides(tensor, call);
    buffers.push_back(buffer_of(tensor));
  }
  return buffers;
}

bool have_one_shape(const Tensors& tensors) {
  return std::ranges::all_of(tensors, [&](auto& t) { return t.sizes() == tensors[0].sizes(); });
}

// On the old backend, lists of one shape go through a flat copy, so their strides count (allgather,
// reduce_scatter).
Buffers staging_for(const Tensors& tensors) {
  Buffers staging;
  for (auto& tensor : tensors) {
    staging.push_back(at::empty(tensor.sizes(), at::TensorOptions(tensor.dtype())));
  }
  return staging;
}

std::function<void()> copying(const Tensors& to, const Tensors& from) {
  Buffers targets, sources;
  std::ranges::transform(to, std::back_inserter(targets), sim::on_host);
  std::ranges::transform(from, std::back_inserter(sources), sim::on_host);
  return [=] {
    for (size_t i = 0; i < targets.size(); ++i) targets[i].copy_(sources[i]);
  };
}

// XCCL scales the caller's own tensor, and then sums (applyPreMulSumIfNeeded).
c10d::ReduceOp scale_in_place(const at::Tensor& input, const c10d::ReduceOp& op) {
  if (op != c10d::ReduceOp::PREMUL_SUM) return op;
  auto& given = static_cast<const c10d::PreMulSumSupplement&>(*op.supplement_);
  sim::BareOperators bare;
  given.tensor_factor.defined() ? input.mul_(given.tensor_factor) : input.mul_(given.double_factor);
  return c10d::ReduceOp::SUM;
}

std::string rooted(const char* call, int64_t root) { return c10::str(call, " with root ", root); }

}  // namespace

Buffers Simccl::for_all(const at::Tensor& tensor) const {
  return Buffers(size_, buffer_of(tensor));
}

Buffers Simccl::for_one(int64_t rank, const at::Tensor& tensor) const {
  check_rank(rank, size_);
  Buffers buffers(size_);
  buffers[rank] = buffer_of(tensor);
  return buffers;
}

Buffers Simccl::parts_of(const at::Tensor& whole) const {
  sim::BareOperators bare;
  return buffer_of(whole).tensor_split(size_);
}

// An all-reduce for which the host waits too.
Handle Simccl::barrier(const c10d::BarrierOptions& options) {
  c10::Device device = likely_device();
  if (!options.device_ids.empty() && !(is_rewritten() && getBoundDeviceId()))
    device.set_index(options.device_ids[0]);
  at::Tensor token = at::zeros({1}, at::device(device).dtype(at::kFloat));
  Exchange exchange =
      reduce_to("all_reduce", for_all(token), buffer_of(token), c10d::ReduceOp::SUM);
  return launch({exchange, {token}, {token}, options.asyncOp, {}, kWholeGroup, true});
}

Handle Simccl::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  at::Tensor tensor = as_real(only(tensors));
  check_contiguous(tensor);
  check_dtype(tensor);
  int64_t root = options.rootRank;
  Exchange exchange =
      all_to_all(rooted("broadcast", root), rank_ == root ? for_all(tensor) : Buffers(),
                 for_one(root, tensor));
  return launch({exchange, tensors, tensors, options.asyncOp, rank_ == root ? tensors : Tensors()});
}

Handle Simccl::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  at::Tensor tensor = as_real(only(tensors), options.reduceOp);
  check_contiguous(tensor);
  check_reduction(tensor, options.reduceOp);
  Exchange exchange = reduce_to("all_reduce", for_all(tensor), buffer_of(tensor), options.reduceOp);
  return launch({exchange, tensors, tensors, options.asyncOp});
}

Handle Simccl::allreduce_coalesced(Tensors& tensors,
                                   const c10d::AllreduceCoalescedOptions& options) {
  check_coalesced(tensors);
  Exchange exchange;
  for (auto& tensor : tensors) {
    check_reduction(tensor, options.reduceOp);
    exchange.add(reduce_to("all_reduce", for_all(tensor), buffer_of(tensor), options.reduceOp));
  }
  return launch({exchange, tensors, tensors, options.asyncOp});
}

Handle Simccl::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  at::Tensor tensor = as_real(only(tensors), options.reduceOp);
  check_contiguous(tensor);
  check_reduction(tensor, options.reduceOp);
  Buffers inputs = for_one(options.rootRank, tensor);
  Exchange exchange = reduce_to("reduce", inputs, inputs[rank_], options.reduceOp);
  Tensors kept = rank_ == options.rootRank ? Tensors() : tensors;
  return launch({exchange, tensors, tensors, options.asyncOp, kept});
}

Exchange Simccl::gather_list(const Tensors& outputs, const at::Tensor& input) const {
  check_contiguous(input);
  check_list(outputs, size_);
  if (is_rewritten()) {
    check_beside(outputs, input);
    TORCH_CHECK(outputs[rank_].numel() == input.numel(),
                "Input tensor must have the same size as the output tensor for its rank");
  } else if (have_one_shape(outputs)) {
    check_dtype(input);
    Buffers staging = staging_for(outputs);
    // XCCL sends a channels_last input as it lies.
    Buffers own = is_xccl() ? Buffers{buffer_of(input)} : staging_for({input});
    Exchange exchange = all_to_all("all_gather", Buffers(size_, own[0]), staging);
    if (is_xccl()) {
      warn_if_orders_differ({staging[0]}, input, "all_gather");
    } else {
      exchange.before.push_back(copying(own, {input}));
    }
    exchange.after.push_back(copying(outputs, staging));
    return exchange;
  }
  // One broadcast from each rank, in a batch.
  check_inside_group([&] { check_dtype(input); });
  warn_if_orders_differ(outputs, input, "all_gather");
  return all_to_all("all_gather by broadcasts", for_all(input), buffers_of(outputs, "all_gather"));
}

Handle Simccl::allgather(std::vector<Tensors>& lists, Tensors& inputs,
                         const c10d::AllgatherOptions& options) {
  return launch(
      {gather_list(lists.at(0), only(inputs)), inputs, lists[0], options.asyncOp, inputs});
}

// The rewrite takes a list for each input, where torch documents one for each rank.
Handle Simccl::allgather_coalesced(std::vector<Tensors>& lists, Tensors& inputs,
                                   const c10d::AllgatherOptions& options) {
  TORCH_CHECK_NOT_IMPLEMENTED(is_rewritten(), "simccl does not support allgather_coalesced");
  TORCH_CHECK(!inputs.empty() && lists.size() == inputs.size(),
              "Input and output tensor lists must have the same nonzero size");
  Call call{{}, {}, {}, options.asyncOp, inputs};
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.add({gather_list(lists[i], inputs[i]), {inputs[i]}, lists[i], options.asyncOp});
  }
  return launch(std::move(call));
}

Handle Simccl::_allgather_base(at::Tensor& output, at::Tensor& input,
                               const c10d::AllgatherOptions& options) {
  check_contiguous(input);
  check_contiguous(output);
  Tensors outputs{output}, inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

Handle Simccl::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                               const c10d::AllgatherOptions& options) {
  Exchange exchange;
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_parts(outputs.at(i), inputs[i], size_);
    check_dtype(inputs[i]);
    check_or_ignore_strides(inputs[i], "all_gather");
    check_or_ignore_strides(outputs[i], "all_gather");
    warn_if_orders_differ({outputs[i]}, inputs[i], "all_gather");
    exchange.add(all_to_all("all_gather", for_all(inputs[i]), parts_of(outputs[i])));
  }
  return launch({exchange, inputs, outputs, options.asyncOp, inputs});
}

Handle Simccl::reduce_scatter(Tensors& outputs, std::vector<Tensors>& lists,
                              const c10d::ReduceScatterOptions& options) {
  const at::Tensor& output = only(outputs);
  const Tensors& inputs = lists.at(0);
  check_contiguous(output);
  check_list(inputs, size_);
  if (is_rewritten()) {
    check_beside(inputs, output);
    TORCH_CHECK(inputs[rank_].numel() == output.numel(),
                "Output tensor must have the same size as the input tensor for its rank");
  }
  Exchange exchange;
  if (!is_rewritten() && have_one_shape(inputs)) {
    check_reduction(output, options.reduceOp);
    Buffers staging = staging_for(inputs);
    at::Tensor result = buffer_of(output);
    // It reduces into output.contiguous(), which for channels_last is a copy that nobody reads.
    if (is_xccl()) {
      warn_if_orders_differ({staging[0]}, output, "reduce_scatter");
    } else if (!output.is_contiguous()) {
      TORCH_WARN("simccl: as on NCCL, reduce_scatter never writes an output with channels last");
      result = at::empty_like(result);
    }
    exchange = reduce_to("reduce_scatter", staging, result, options.reduceOp);
    exchange.before.push_back(copying(staging, inputs));
  } else {
    // One reduce to each rank, in a batch.
    check_inside_group([&] { check_reduction(output, options.reduceOp); });
    warn_if_orders_differ(inputs, output, "reduce_scatter");
    exchange = reduce_to("reduce_scatter by reduces", buffers_of(inputs, "reduce_scatter"),
                         buffer_of(output), options.reduceOp);
  }
  return launch({exchange, inputs, outputs, options.asyncOp});
}

Handle Simccl::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                    const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output}, inputs{input};
  // With one rank it copies between flattened tensors (pytorch#170922). A strided output is then
  // right if it can be viewed flat, and is left as it was if not.
  bool is_strided = !input.is_contiguous() || !output.is_contiguous();
  if (!is_rewritten() && !is_xccl() && size_ == 1 && is_strided) {
    check_parts(input, output, size_);
    if (!output.is_contiguous())
      TORCH_WARN("simccl: as on NCCL, reduce_scatter may not write a strided output");
    Exchange exchange;
    exchange.after.push_back(copying({output.flatten()}, {input.flatten()}));
    return launch({exchange, inputs, outputs, options.asyncOp});
  }
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

Handle Simccl::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                               const c10d::ReduceScatterOptions& options) {
  Exchange exchange;
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_parts(inputs[i], outputs.at(i), size_);
    check_reduction(inputs[i], options.reduceOp);
    check_or_ignore_strides(inputs[i], "reduce_scatter");
    check_or_ignore_strides(outputs[i], "reduce_scatter");
    warn_if_orders_differ({outputs[i]}, inputs[i], "reduce_scatter");
    c10d::ReduceOp op = is_xccl() ? scale_in_place(inputs[i], options.reduceOp) : options.reduceOp;
    exchange.add(reduce_to("reduce_scatter", parts_of(inputs[i]), buffer_of(outputs[i]), op));
  }
  return launch({exchange, inputs, outputs, options.asyncOp});
}

Handle Simccl::gather(std::vector<Tensors>& lists, Tensors& inputs,
                      const c10d::GatherOptions& options) {
  const at::Tensor& input = only(inputs);
  check_contiguous(input);
  Tensors outputs = rank_ == options.rootRank ? lists.at(0) : Tensors();
  if (rank_ == options.rootRank) check_list(outputs, size_, &input);
  check_convertible(input);
  Exchange exchange;
  if (rank_ == options.rootRank) {
    // The root's own part is an ordinary copy, here and in scatter.
    Buffers parts = buffers_of(outputs, "gather");
    warn_if_orders_differ(outputs, input, "gather");
    parts[rank_].reset();
    exchange = all_to_all("gather", {}, parts);
    exchange.after.push_back(copying({outputs[rank_]}, inputs));
  } else {
    exchange = all_to_all("gather", for_one(options.rootRank, input), {});
  }
  return launch({exchange, inputs, outputs, options.asyncOp, inputs});
}

#if TORCH_VERSION_MINOR >= 14
Handle Simccl::gather_single(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options) {
  bool is_root = rank_ == options.rootRank;
  check_contiguous(input);
  if (is_root) {
    check_contiguous(output);
    check_parts(output, input, size_);
    warn_if_orders_differ({output}, input, "gather");
  }
  check_dtype(input);
  Exchange exchange = all_to_all("gather", for_one(options.rootRank, input),
                                 is_root ? parts_of(output) : Buffers());
  return launch(
      {exchange, {input}, is_root ? Tensors{output} : Tensors(), options.asyncOp, {input}});
}
#endif

Handle Simccl::scatter(Tensors& outputs, std::vector<Tensors>& lists,
                       const c10d::ScatterOptions& options) {
  const at::Tensor& output = only(outputs);
  Tensors inputs = rank_ == options.rootRank ? lists.at(0) : Tensors();
  if (rank_ == options.rootRank) check_list(inputs, size_, &output);
  check_convertible(output);
  check_or_ignore_strides(output, "scatter");
  Exchange exchange;
  if (rank_ == options.rootRank) {
    Buffers parts = buffers_of(inputs, "scatter");
    warn_if_orders_differ(inputs, output, "scatter");
    parts[rank_].reset();
    exchange = all_to_all("scatter", parts, {});
    exchange.after.push_back(copying(outputs, {inputs[rank_]}));
  } else {
    exchange = all_to_all("scatter", {}, for_one(options.rootRank, output));
  }
  return launch({exchange, inputs, outputs, options.asyncOp, inputs});
}

Handle Simccl::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  for (auto* tensors : {&outputs, &inputs}) {
    check_list(*tensors, size_);
    std::ranges::for_each(*tensors, is_xccl() ? check_transferable : check_contiguous);
  }
  if (is_rewritten()) {
    check_beside(inputs, inputs[0]);
    check_beside(outputs, inputs[0]);
  }
  warn_if_orders_differ(outputs, inputs[0], "all_to_all");
  // all2all in torch/csrc/cuda/nccl.cpp looks at each dtype inside its group.
  check_inside_group([&] { std::ranges::for_each(inputs, check_convertible); });
  Exchange exchange =
      all_to_all("all_to_all", buffers_of(inputs, "all_to_all"), buffers_of(outputs, "all_to_all"));
  return launch({exchange, inputs, outputs, options.asyncOp});
}

Handle Simccl::alltoall_base(at::Tensor& output, at::Tensor& input,
                             std::vector<int64_t>& output_rows, std::vector<int64_t>& input_rows,
                             const c10d::AllToAllOptions& options) {
  check_contiguous(output);
  check_contiguous(input);
  check_convertible(input);
  if (is_rewritten()) check_beside({output}, input);
  warn_if_orders_differ({output}, input, "all_to_all");
  bool is_even = output_rows.empty() && input_rows.empty();
  auto split = [&](const at::Tensor& whole, std::vector<int64_t> rows) {
    if (!is_even || is_torch_from(2, 14) || is_xccl()) c10d::checkSplitSizes(rows, whole, size_);
    if (rows.empty()) return parts_of(whole);
    for (auto& count : rows) count *= whole.size(0) ? whole.numel() / whole.size(0) : 0;
    sim::BareOperators bare;
    return buffer_of(whole).split_with_sizes(rows);
  };
  TORCH_CHECK_VALUE(!is_even || is_torch_from(2, 14) || input.numel() % size_ == 0,
                    "Tensor's dim 0 does not divide equally across group size");
  TORCH_CHECK(!(is_even && (is_rewritten() || is_xccl())) || input.numel() == output.numel(),
              "Input and output tensors must have same size");
  Exchange exchange =
      all_to_all("all_to_all", split(input, input_rows), split(output, output_rows));
  return launch({exchange, {input}, {output}, options.asyncOp});
}

// A send ends only when its receive runs. NCCL may buffer a small one, but does not promise to.
Simccl::Call Simccl::transfer_call(const Tensors& tensors, int peer, bool is_send) const {
  const at::Tensor& tensor = only(tensors);
  check_transferable(tensor);
  // pointToPoint opens a group before it looks at the dtype. XCCL's closes it again.
  is_xccl() ? check_dtype(tensor) : check_inside_group([&] { check_dtype(tensor); });
  Buffers one = for_one(peer, tensor);
  Exchange exchange = is_send ? all_to_all("", one, {}) : all_to_all("", {}, one);
  return {exchange, tensors, tensors, true, {}, peer};
}

}  // namespace simccl
