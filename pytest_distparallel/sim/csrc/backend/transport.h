// Carries messages between processes. All of a process's groups share it: one thread, and one
// connection to each peer, which is made when it is first needed.
#pragma once

#include <netinet/in.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>

namespace simccl {

using Clock = std::chrono::steady_clock;

// A group's place in one process. It travels as plain bytes.
struct Mailbox {
  sockaddr_in address;
  // Names the process, and keeps out whoever has not been told it by way of a group's store.
  uint64_t secret;
  uint64_t number;
};

struct Envelope {
  // The sender's rank. Messages of one sender and channel keep their order.
  int rank, channel;
  size_t bytes;
  // The sender's device, and the call that it made.
  size_t place;
  char call[112];
};

struct Letter {
  Envelope envelope;
  std::unique_ptr<char[]> data;
};

Mailbox open_mailbox();
// Drops its letters, and any that come later.
void close_mailbox(const Mailbox& own);

// While these two wait they call `check` now and then, which ends the wait by throwing.

// Waits only for the peer's process, and never for a receive. False if the process is gone.
bool post(const Mailbox& to, const Envelope& envelope, const void* data,
          const std::function<void()>& check);
// The next letter of a rank and a channel, or none if the rank's process is gone.
std::optional<Letter> collect(const Mailbox& own, const Mailbox& from, int rank, int channel,
                              const std::function<void()>& check);

}  // namespace simccl
