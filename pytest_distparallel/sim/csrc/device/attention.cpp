// The fused kernels of scaled_dot_product_attention, which keep no matrix of scores, and CUDA's
// choice among them.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/native/DispatchStub.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>

#include "generator.h"
#include "kernels.h"

namespace at::native {

// torch does not ship the header that has this (transformers/attention.h).
using fused_sdp_choice_fn = int64_t (*)(const Tensor&, const Tensor&, const Tensor&,
                                        const std::optional<Tensor>&, double, bool,
                                        std::optional<double>, bool);
DECLARE_DISPATCH(fused_sdp_choice_fn, _fused_sdp_choice_stub)

}  // namespace at::native

namespace sim {
namespace attention {

using at::Tensor;
using Mask = const std::optional<Tensor>&;
using Scale = std::optional<double>;
using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// The host's scores are made for this many elements' worth of heads at a time.
constexpr int64_t kScoresAtOnce = 1 << 24;
// The efficient kernel pads its row sums to a multiple of this.
constexpr int64_t kRowsOfABlock = 32;

// What both passes share, on the host and in float32. Tensors are [batch, head, token, feature].
struct Problem {
  Tensor query, key, value, bias;
  double dropout, scale;
  bool is_causal;
  at::Generator generator;

  Problem(const Tensor& q, const Tensor& k, const Tensor& v, Mask mask, const Tensor& seed,
          double rate, bool causal, Scale factor)
      : query(q.to(at::kFloat)),
        key(for_each_head(k, q)),
        value(for_each_head(v, q)),
        bias(mask.value_or(Tensor())),
        dropout(rate),
        scale(factor.value_or(1 / std::sqrt(q.size(3)))),
        is_causal(causal) {
    if (bias.defined()) bias = bias.expand({q.size(0), q.size(1), q.size(2), k.size(2)});
    if (dropout > 0) generator = at::detail::createCPUGenerator(seed.item<int64_t>());
  }

  static Tensor for_each_head(const Tensor& shared, const Tensor& query) {
    Tensor wide = shared.to(at::kFloat);
    int64_t sharers = query.size(1) / std::max<int64_t>(shared.size(1), 1);
    return sharers > 1 ? wide.repeat_interleave(sharers, 1) : wide;
  }

  // Calls `step(some, scores, kept)`, where `some` narrows a tensor to the heads at hand.
  template <class Step>
  void by_heads(Step step) {
    int64_t each = std::max<int64_t>(query.size(0) * query.size(2) * key.size(2), 1);
    int64_t heads = std::max<int64_t>(kScoresAtOnce / each, 1);
    for (int64_t first = 0; first < query.size(1); first += heads) {
      auto some = [=](const Tensor& tensor) { return tensor.slice(1, first, first + heads); };
      Tensor scores = some(query).matmul(some(key).mT()).mul_(scale), kept;
      if (bias.defined()) scores.add_(some(bias));
      if (is_causal) {
        scores.masked_fill_(at::ones({query.size(2), key.size(2)}, at::kBool).triu_(1), -INFINITY);
      }
      if (dropout > 0) {
        kept = at::empty_like(scores).bernoulli_(1 - dropout, generator);
        if (dropout < 1) kept.div_(1 - dropout);
      }
      step(some, scores, kept);
    }
  }
};

// A row with every key masked has no weight, where the plain formula would give it NaNs.
Tensor weights_of(const Tensor& scores, const Tensor& row_sums) {
  return scores.sub_(row_sums.masked_fill(row_sums.isneginf(), 0).unsqueeze(-1)).exp_();
}

// Like the real kernels' results, it has each token's heads side by side.
Tensor token_major(const Tensor& like, int64_t features) {
  return like.new_empty({like.size(0), like.size(2), like.size(1), features}).transpose(1, 2);
}

std::tuple<Tensor, Tensor> forward(const Tensor& q, const Tensor& k, const Tensor& v, Mask mask,
                                   const Tensor& seed, double dropout, bool is_causal, Scale scale,
                                   bool is_flash) {
  Problem problem(q, k, v, mask, seed, dropout, is_causal, scale);
  Tensor output = is_flash ? at::empty_like(q) : token_major(q, v.size(3));
  int64_t rows = q.size(2), block = is_flash ? 1 : kRowsOfABlock;
  Tensor row_sums =
      at::full({q.size(0), q.size(1), (rows + block - 1) / block * block}, INFINITY, at::kFloat);
  problem.by_heads([&](auto some, const Tensor& scores, const Tensor& kept) {
    Tensor sums = some(row_sums).narrow(2, 0, rows).copy_(scores.logsumexp(-1));
    Tensor weights = weights_of(scores, sums);
    // The sums' own rounding would otherwise scale each row.
    weights.div_(weights.sum(-1, true).clamp_min_(0.5));
    some(output).copy_((kept.defined() ? weights.mul_(kept) : weights).matmul(some(problem.value)));
  });
  return {output, row_sums};
}

// From the given output and sums, which under context parallelism are those of all keys.
Four backward(const Tensor& gradient, const Tensor& q, const Tensor& k, const Tensor& v, Mask mask,
              const Tensor& output, const Tensor& row_sums, const Tensor& seed, double dropout,
              bool is_causal, Scale scale, bool of_mask) {
  Problem problem(q, k, v, mask, seed, dropout, is_causal, scale);
  Tensor incoming = gradient.to(at::kFloat), centre = (incoming * output).sum(-1, true);
  Tensor dq = at::empty_like(q), dk = at::empty_like(problem.key);
  Tensor dv = at::empty_like(problem.value);
  Tensor dmask = of_mask ? problem.bias.new_empty(problem.bias.sizes()) : q.new_empty({0});
  problem.by_heads([&](auto some, const Tensor& scores, const Tensor& kept) {
    Tensor weights = weights_of(scores, some(row_sums).narrow(2, 0, q.size(2)));
    Tensor slopes = some(incoming).matmul(some(problem.value).mT());
    if (kept.defined()) slopes.mul_(kept);
    slopes.sub_(some(centre)).mul_(weights);
    if (of_mask) some(dmask).copy_(slopes);
    slopes.mul_(problem.scale);
    some(dq).copy_(slopes.matmul(some(problem.key)));
    some(dk).copy_(slopes.mT().matmul(some(problem.query)));
    some(dv).copy_((kept.defined() ? weights.mul_(kept) : weights).mT().matmul(some(incoming)));
  });
  auto like = [](const Tensor& shared, const Tensor& wide) {
    if (wide.size(1) == shared.size(1)) return at::empty_like(shared).copy_(wide);
    return at::empty_like(shared).copy_(wide.unflatten(1, {shared.size(1), -1}).sum(2));
  };
  return {dq, like(k, dk), like(v, dv), dmask};
}

// Through the dispatcher, so that they run in stream order as any other kernel does.
template <auto& function>
auto& on_device(const char* name) {
  using Signature = std::remove_reference_t<decltype(function)>;
  static auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
  return op;
}

constexpr const char *kForward = "distparallel::attention",
                     *kBackward = "distparallel::attention_backward";

Tensor seed_for(const Tensor& query, double dropout) {
  Tensor seed = query.new_empty({}, at::kLong);
  if (dropout == 0) return seed;
  return seed.fill_(static_cast<int64_t>(draw_seed(default_generator(query.device().index()))));
}

auto flash(const Tensor& q, const Tensor& k, const Tensor& v, double dropout, bool is_causal, bool,
           Scale scale) {
  Tensor seed = seed_for(q, dropout);
  auto [output, sums] =
      on_device<forward>(kForward).call(q, k, v, {}, seed, dropout, is_causal, scale, true);
  return std::tuple(output, sums, Tensor(), Tensor(), q.sym_size(2), k.sym_size(2), seed,
                    at::empty_like(seed), q.new_empty({0}));
}

auto flash_backward(const Tensor& gradient, const Tensor& q, const Tensor& k, const Tensor& v,
                    const Tensor& output, const Tensor& sums, const Tensor&, const Tensor&,
                    c10::SymInt, c10::SymInt, double dropout, bool is_causal, const Tensor& seed,
                    const Tensor&, Scale scale) {
  if (!gradient.defined()) return std::tuple<Tensor, Tensor, Tensor>();
  auto [dq, dk, dv, _] = on_device<backward>(kBackward).call(
      gradient, q, k, v, {}, output, sums, seed, dropout, is_causal, scale, false);
  return std::tuple(dq, dk, dv);
}

Four efficient(const Tensor& q, const Tensor& k, const Tensor& v, Mask mask, bool with_sums,
               double dropout, bool is_causal, Scale scale) {
  Tensor seed = seed_for(q, dropout);
  auto [output, sums] =
      on_device<forward>(kForward).call(q, k, v, mask, seed, dropout, is_causal, scale, false);
  if (!with_sums) sums = sums.new_empty({q.size(0), q.size(1), 0});
  return {output, sums, seed, at::empty_like(seed)};
}

Four efficient_backward(const Tensor& gradient, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& mask, const Tensor& output, const Tensor& sums,
                        const Tensor& seed, const Tensor&, double dropout,
                        std::array<bool, 4> wanted, bool is_causal, Scale scale) {
  if (!gradient.defined()) return {};
  bool of_mask = wanted[3] && mask.defined();
  auto [dq, dk, dv, dmask] = on_device<backward>(kBackward).call(
      gradient, q, k, v, mask.defined() ? std::optional(mask) : std::nullopt, output, sums, seed,
      dropout, is_causal, scale, of_mask);
  return {dq, dk, dv, of_mask ? dmask : Tensor()};
}

bool trains(const Tensor& q, const Tensor& k, const Tensor& v, Mask mask) {
  return at::GradMode::is_enabled() && (q.requires_grad() || k.requires_grad() ||
                                        v.requires_grad() || (mask && mask->requires_grad()));
}

// select_sdp_backend in transformers/cuda/sdp_utils.cpp, for compute capability 8.0. XPU has
// oneDNN's kernel for inference too, which torch calls overrideable (xpu/Attention.cpp).
at::SDPBackend choose_kernel(const Tensor& q, const Tensor& k, const Tensor& v, Mask mask,
                             double dropout, bool is_causal, bool shares_heads) {
  auto is_like_query = [&](const Tensor& t) {
    return !t.is_nested() && t.dim() == 4 && t.dtype() == q.dtype() && t.sym_stride(3) == 1 &&
           t.sym_size(0) == q.sym_size(0) && t.sym_size(2) > 0;
  };
  at::Context& flags = at::globalContext();
  if (is_like_query(q) && is_like_query(k) && is_like_query(v) && q.sym_size(3) == k.sym_size(3) &&
      k.sym_size(1) == v.sym_size(1) && k.sym_size(2) == v.sym_size(2)) {
    bool is_narrow = q.dtype() == at::kHalf || q.dtype() == at::kBFloat16;
    bool has_mask = mask && mask->defined(), has_all_heads = q.sym_size(1) == k.sym_size(1);
    bool heads_fit = has_all_heads || (shares_heads && q.sym_size(1) % k.sym_size(1) == 0);
    if (flags.userEnabledFlashSDP() && is_narrow && !has_mask && q.sym_size(3) == v.sym_size(3) &&
        q.sym_size(3) <= 256 && (!is_causal || q.sym_size(2) == k.sym_size(2)) && heads_fit) {
      return at::SDPBackend::flash_attention;
    }
    int64_t alignment = is_narrow ? 8 : 4;
    if (flags.userEnabledMemEfficientSDP() && (is_narrow || q.dtype() == at::kFloat) &&
        has_all_heads && q.sym_size(3) % alignment == 0 && v.sym_size(3) % alignment == 0 &&
        (!has_mask || mask->sym_stride(-1) == 1)) {
      return at::SDPBackend::efficient_attention;
    }
    if (q.is_xpu() && flags.userEnabledOverrideableSDP() &&
        (is_narrow || q.dtype() == at::kFloat) && heads_fit && q.sym_size(3) <= 576 &&
        v.sym_size(3) <= 576 && dropout == 0 && !trains(q, k, v, mask)) {
      return at::SDPBackend::overrideable;
    }
  }
  if (flags.userEnabledMathSDP()) return at::SDPBackend::math;
  if (flags.userEnabledCuDNNSDP() && !q.is_xpu()) refuse("cuDNN's attention");
  TORCH_CHECK(false, "No available kernel. Aborting execution.");
}

int64_t choice(const Tensor& q, const Tensor& k, const Tensor& v, Mask mask, double dropout,
               bool is_causal, Scale, bool shares_heads) {
  return static_cast<int64_t>(choose_kernel(q, k, v, mask, dropout, is_causal, shares_heads));
}

// torch's own takes flash attention to mean the CPU's for a device from outside. It also asks a
// DispatchStub, which has no place for XPU unless torch was built for it.
Tensor without_cuda(const Tensor& q, const Tensor& k, const Tensor& v, Mask mask, double dropout,
                    bool is_causal, Scale scale, bool shares_heads) {
  auto chosen = is_ours(q.device()) ? choose_kernel(q, k, v, mask, dropout, is_causal, shares_heads)
                                    : at::SDPBackend::error;
  if (chosen == at::SDPBackend::flash_attention) {
    return std::get<0>(
        at::_scaled_dot_product_flash_attention(q, k, v, dropout, is_causal, false, scale));
  }
  if (!q.is_xpu()) {
    return at::native::scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale,
                                                    shares_heads);
  }
  std::optional<Tensor> bias = mask && mask->defined() ? mask : std::nullopt;
  TORCH_CHECK(q.dtype() == k.dtype() && q.dtype() == v.dtype(),
              "Expected query, key, and value to have the same dtype");
  TORCH_CHECK(!bias || bias->dtype() == at::kBool || bias->dtype() == at::kFloat ||
                  bias->dtype() == q.dtype(),
              "Expected attn_mask dtype to be bool or float or to match query dtype");
  if (bias && bias->dtype() == at::kBool) {
    bias = at::zeros_like(*bias, q.scalar_type()).masked_fill(bias->logical_not(), -INFINITY);
  }
  bool with_sums = trains(q, k, v, bias);
  // XPU trains float32 with the math kernel (xpu/Attention.cpp), whose causal mask DTensor
  // refuses. Plain tensors would differ only in memory, of which we give a lower bound.
  // The efficient operator stands in for oneDNN's, but DTensor would split its shared heads
  // wrongly.
  bool needs_math = at::isTensorSubclassLike(q) && ((with_sums && q.dtype() == at::kFloat) ||
                                                    chosen == at::SDPBackend::overrideable);
  if (needs_math || (bias && is_causal) || chosen == at::SDPBackend::math) {
    return std::get<0>(at::_scaled_dot_product_attention_math(q, k, v, bias, dropout, is_causal, {},
                                                              scale, shares_heads));
  }
  if (bias) {
    bias = bias->expand_symint({q.sym_size(0), q.sym_size(1), q.sym_size(2), k.sym_size(2)});
  }
  return std::get<0>(at::_scaled_dot_product_efficient_attention(q, k, v, bias, with_sums, dropout,
                                                                 is_causal, scale));
}

}  // namespace attention

void register_attention() {
  using namespace attention;
  using Key = c10::DispatchKey;
  auto& own = *new torch::Library(torch::Library::DEF, "distparallel", {}, __FILE__, __LINE__);
  own.def(kForward, torch::dispatch(Key::CPU, forward));
  own.def(kBackward, torch::dispatch(Key::CPU, backward));

  auto& library = library_for(dispatch_key());
  library.impl("_scaled_dot_product_flash_attention", flash);
  library.impl("_scaled_dot_product_flash_attention_backward", flash_backward);
  library.impl("_scaled_dot_product_efficient_attention", efficient);
  library.impl("_scaled_dot_product_efficient_attention_backward", efficient_backward);
  library.impl("_fused_sdp_choice", choice);
  if (device_type == c10::kCUDA) {
    at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choice);
    return;
  }
  library_for(Key::CompositeImplicitAutograd).impl("scaled_dot_product_attention", without_cuda);
  if (device_type == c10::kPrivateUse1) {
    at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choice);
  }
}

}  // namespace sim
