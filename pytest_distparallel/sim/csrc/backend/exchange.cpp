#include "exchange.h"

#include <cstring>
#include <deque>
#include <ranges>

#include "../device/memory.h"
#include "release.h"
#include "rules.h"

namespace simccl {
namespace {

// Transfers never pair up with collectives, nor either with the making of a communicator.
int channel_of(const Message& message) {
  return message.call.empty()         ? 1
         : message.call == kPairing   ? 2
         : message.call == kSplitting ? 3
                                      : 4;
}

// On this one a receiver tells that it has come to the call.
int receipts_of(const Message& message) { return -channel_of(message); }

// In a collective, the peer's own data tells that as well.
bool is_answered(const Message& message, const std::vector<Message>& other_way) {
  return !message.call.empty() && std::ranges::any_of(other_way, [&](const Message& other) {
    return other.peer == message.peer && other.call == message.call;
  });
}

// NCCL's guide leaves a disagreement undefined: "hangs, crashes, or data corruption". We raise.
void check_agreement(const Message& wanted, const std::string& call, size_t bytes) {
  auto show = [](const std::string& name, size_t size) {
    return c10::str(name.empty() ? "a transfer" : name, " of ", size, " bytes");
  };
  TORCH_CHECK(call == wanted.call && bytes == wanted.data.nbytes(), "simccl: expected ",
              show(wanted.call, wanted.data.nbytes()), " from rank ", wanted.peer,
              " of the group, which made ", show(call, bytes), "; ", library_label(),
              " would hang or give wrong data");
}

void deliver(const Letter& letter, const Message& message, size_t place) {
  // initTransportsRank in NCCL's src/init.cc
  TORCH_CHECK(place == 0 || letter.envelope.place != place,
              "simccl: Duplicate GPU detected: this rank and rank ", message.peer,
              " of the group use the same device; give each rank its own with set_device");
  check_agreement(message, letter.envelope.call, letter.envelope.bytes);
  std::copy_n(letter.data.get(), letter.envelope.bytes,
              static_cast<char*>(message.data.data_ptr()));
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

void Exchange::run(Wire& wire, size_t place) const {
  sim::BareOperators bare;
  auto start = Clock::now();
  auto is_remote = [&](const Message& message) { return message.peer != wire.rank(); };
  for (auto& step : before) step();

  for (auto& message : sends | std::views::filter(is_remote)) {
    Envelope envelope{0, channel_of(message), message.data.nbytes(), place, {}};
    message.call.copy(envelope.call, sizeof(envelope.call) - 1);
    wire.send(message.peer, envelope, message.data.const_data_ptr(), start);
  }
  for (auto& message : receives | std::views::filter(is_remote)) {
    if (is_answered(message, sends)) continue;
    wire.send(message.peer, {0, receipts_of(message), 0, 0, {}}, nullptr, start);
  }
  deliver_locally(*this, wire.rank());
  for (auto& message : receives | std::views::filter(is_remote)) {
    deliver(wire.receive(message.peer, channel_of(message), start), message, place);
  }
  // A send ends only once its receiver has come.
  for (auto& message : sends | std::views::filter(is_remote)) {
    if (!is_answered(message, receives)) wire.receive(message.peer, receipts_of(message), start);
  }

  for (auto& step : after) step();
}

at::Tensor buffer_of(const at::Tensor& tensor) {
  check_on_device(tensor);
  at::Tensor host = sim::on_host(tensor);
  size_t end = (host.storage_offset() + host.numel()) * host.itemsize();
  TORCH_CHECK(host.numel() == 0 || end <= host.storage().nbytes(),
              "simccl: an illegal memory access: ", library_label(),
              " ignores strides here, and would run past the tensor's memory; call .contiguous()");
  host.unsafeGetTensorImpl()->set_sizes_contiguous({host.numel()});
  return host;
}

}  // namespace simccl
