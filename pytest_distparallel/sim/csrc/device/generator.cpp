#include "generator.h"

#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>
#include <random>

#include "context.h"

namespace sim {
namespace {

class CountingGenerator final : public c10::GeneratorImpl {
 public:
  explicit CountingGenerator(c10::DeviceIndex device)
      : GeneratorImpl({device_type, device}, c10::DispatchKeySet(dispatch_key())) {}

  void set_current_seed(uint64_t seed) override { *state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_->seed;
  }
  void set_offset(uint64_t offset) override { state_->offset = offset; }
  uint64_t get_offset() const override { return state_->offset; }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(state_.get(), bytes.data(), sizeof(State));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state_.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }

  // Generators that share a state, which CUDA has for its graphs.
  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    auto* source = dynamic_cast<CountingGenerator*>(other.get());
    TORCH_CHECK(source, "Expected a ", device_label(), " Generator");
    state_ = source->state_;
  }
  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    auto twin = c10::make_intrusive<CountingGenerator>(device().index());
    twin->state_ = state_;
    return twin;
  }

 private:
  CountingGenerator* clone_impl() const override {
    auto* clone = new CountingGenerator(device().index());
    *clone->state_ = *state_;
    return clone;
  }

  // DTensor edits these 16 bytes to give each shard its own numbers (OffsetBasedRNGTracker).
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<CountingGenerator>(resolve(device));
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  // For every device that there could be, since seeding may come before the visible ones are known.
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>;
    for (int index = 0; index < kMostDevices; ++index) {
      all->push_back(at::make_generator<CountingGenerator>(index));
      // Until they are seeded, devices draw different numbers (getDefaultCUDAGenerator).
      all->back().seed();
    }
    return all;
  }();
  return generators[resolve(device)];
}

uint64_t draw_seed(at::Generator generator) {
  std::lock_guard lock(generator.mutex());
  uint64_t seed = generator.current_seed(), offset = generator.get_offset();
  // Philox's offset is always a multiple of 4.
  generator.set_offset(offset + 4);
  std::array<uint32_t, 1> mixed;
  std::seed_seq{seed, seed >> 32, offset, offset >> 32}.generate(mixed.begin(), mixed.end());
  return mixed[0];
}

}  // namespace sim
