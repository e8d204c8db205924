// One group's use of the transport: finding its peers, its timeout, and its abort.
#pragma once

#include <atomic>
#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "transport.h"

namespace simccl {

using Store = c10::intrusive_ptr<c10d::Store>;

// Why a call ended before its peers had done their part.
struct Interruption : std::runtime_error {
  enum Cause { kAborted, kTimeout, kPeerGone } cause;
  Interruption(Cause why, const std::string& text) : std::runtime_error(text), cause(why) {}
};

class Wire {
 public:
  Wire(int rank, int size, std::chrono::milliseconds limit)
      : timeout(limit), rank_(rank), peers_(size) {}
  Wire(const Wire&) = delete;
  ~Wire() { close_mailbox(own_); }

  int rank() const { return rank_; }
  const Mailbox& mailbox() const { return own_; }
  // Peers are looked up in the store as each is first needed, unless a split has told of them.
  void announce_in(Store store);
  void introduce(int peer, const Mailbox& mailbox) { peers_.at(peer) = mailbox; }

  // These throw an Interruption. The timeout counts from `start`.
  void send(int peer, Envelope envelope, const void* data, Clock::time_point start);
  Letter receive(int peer, int channel, Clock::time_point start);

  std::atomic<std::chrono::milliseconds> timeout;
  std::atomic<bool> is_aborted = false;

 private:
  Mailbox find(int peer, Clock::time_point start);
  void check(int peer, Clock::time_point start) const;

  int rank_;
  Mailbox own_ = open_mailbox();
  Store store_;
  std::string key_prefix_;
  std::mutex mutex_;
  std::vector<std::optional<Mailbox>> peers_;
};

}  // namespace simccl
