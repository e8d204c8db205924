#include "exchange.h"

#include <cstring>
#include <deque>

#include "../device/memory.h"
#include "rules.h"

namespace simccl {
namespace {

// A message opens with this. Small ones are whole in it, which halves the trips over the wire.
struct Envelope {
  size_t place, bytes;
  char call[112];
};
constexpr size_t kEnclosedBytes = 1 << 16;

using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

// Transfers never pair up with collectives, nor a large message's data with an envelope.
int tag_of(const Message& message, bool is_envelope) {
  return 4 * (message.call == kPairing) + 2 * message.call.empty() + is_envelope;
}

at::Tensor seal(const Message& message, size_t place) {
  Envelope envelope{place, message.data.nbytes(), {}};
  message.call.copy(envelope.call, sizeof(envelope.call) - 1);
  size_t enclosed = envelope.bytes <= kEnclosedBytes ? envelope.bytes : 0;
  at::Tensor sealed = at::empty({static_cast<int64_t>(sizeof(Envelope) + enclosed)}, at::kByte);
  std::memcpy(sealed.data_ptr(), &envelope, sizeof(Envelope));
  auto* data = static_cast<const uint8_t*>(message.data.const_data_ptr());
  std::copy_n(data, enclosed, sealed.data_ptr<uint8_t>() + sizeof(Envelope));
  return sealed;
}

// NCCL's guide leaves a disagreement undefined: "hangs, crashes, or data corruption". We raise.
void check_agreement(const Message& wanted, const std::string& call, size_t bytes) {
  auto show = [](const std::string& name, size_t size) {
    return c10::str(name.empty() ? "a transfer" : name, " of ", size, " bytes");
  };
  TORCH_CHECK(call == wanted.call && bytes == wanted.data.nbytes(), "simccl: expected ",
              show(wanted.call, wanted.data.nbytes()), " from rank ", wanted.peer,
              " of the group, which made ", show(call, bytes),
              "; NCCL would hang or give wrong data");
}

// Whether the data was enclosed.
bool unseal(const Message& message, const at::Tensor& sealed, size_t place) {
  Envelope envelope;
  std::memcpy(&envelope, sealed.data_ptr(), sizeof(Envelope));
  // initTransportsRank in NCCL's src/init.cc
  TORCH_CHECK(envelope.place != place, "simccl: Duplicate GPU detected: this rank and rank ",
              message.peer, " of the group use the same device; use world.device");
  check_agreement(message, envelope.call, envelope.bytes);
  if (envelope.bytes > kEnclosedBytes) return false;
  std::copy_n(sealed.data_ptr<uint8_t>() + sizeof(Envelope), envelope.bytes,
              static_cast<uint8_t*>(message.data.data_ptr()));
  return true;
}

// Messages to oneself pair up in order within one batch (scheduleP2pTasksToPlan in enqueue.cc).
void deliver_locally(const Exchange& exchange, int rank) {
  std::deque<const Message*> sent;
  for (auto& message : exchange.sends) {
    if (message.peer == rank) sent.push_back(&message);
  }
  for (auto& message : exchange.receives) {
    if (message.peer != rank) continue;
    TORCH_CHECK(!sent.empty(), "simccl: Trying to recv to self without a matching send");
    const at::Tensor& data = sent.front()->data;
    check_agreement(message, sent.front()->call, data.nbytes());
    if (data.nbytes()) std::memmove(message.data.data_ptr(), data.data_ptr(), data.nbytes());
    sent.pop_front();
  }
  TORCH_CHECK(sent.empty(), "simccl: Trying to send to self without a matching recv");
}

}  // namespace

void Exchange::add(const Exchange& other) {
  sends.insert(sends.end(), other.sends.begin(), other.sends.end());
  receives.insert(receives.end(), other.receives.begin(), other.receives.end());
  before.insert(before.end(), other.before.begin(), other.before.end());
  after.insert(after.end(), other.after.begin(), other.after.end());
}

void Exchange::run(c10d::Backend& wire, size_t place) const {
  sim::BareOperators bare;
  Works works;
  auto post = [&](auto method, const Message& message, const at::Tensor& data, bool is_envelope) {
    std::vector<at::Tensor> tensors{data};
    return works.emplace_back((wire.*method)(tensors, message.peer, tag_of(message, is_envelope)));
  };
  for (auto& step : before) step();

  std::vector<std::pair<const Message*, at::Tensor>> expected;
  for (auto& message : receives) {
    if (message.peer == wire.getRank()) continue;
    at::Tensor sealed = at::empty({sizeof(Envelope) + kEnclosedBytes}, at::kByte);
    expected.emplace_back(&message, sealed);
    post(&c10d::Backend::recv, message, sealed, true);
  }
  for (auto& message : sends) {
    if (message.peer == wire.getRank()) continue;
    post(&c10d::Backend::send, message, seal(message, place), true);
    if (message.data.nbytes() > kEnclosedBytes) {
      post(&c10d::Backend::send, message, message.data, false);
    }
  }
  deliver_locally(*this, wire.getRank());
  for (size_t i = 0; i < expected.size(); ++i) {
    auto& [message, sealed] = expected[i];
    works[i]->wait();
    if (!unseal(*message, sealed, place))
      post(&c10d::Backend::recv, *message, message->data, false);
  }
  for (size_t i = expected.size(); i < works.size(); ++i) works[i]->wait();

  for (auto& step : after) step();
}

at::Tensor buffer_of(const at::Tensor& tensor) {
  check_on_device(tensor);
  at::Tensor host = sim::on_host(tensor);
  size_t end = (host.storage_offset() + host.numel()) * host.itemsize();
  TORCH_CHECK(host.numel() == 0 || end <= host.storage().nbytes(),
              "simccl: an illegal memory access: NCCL ignores strides here, and would run past the "
              "tensor's memory; call .contiguous()");
  host.unsafeGetTensorImpl()->set_sizes_contiguous({host.numel()});
  return host;
}

}  // namespace simccl
