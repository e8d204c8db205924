#include "wire.h"

#include <cstring>
#include <thread>

namespace simccl {
namespace {

[[noreturn]] void peer_is_gone(int peer) {
  throw Interruption(Interruption::kPeerGone, c10::str("simccl: Connection closed by peer: rank ",
                                                       peer, " of the group has exited"));
}

}  // namespace

void Wire::announce_in(Store store) {
  store_ = std::move(store);
  // A store can outlive a group, and then serve another of the same name.
  int64_t generation = store_->add(c10::str("simccl/", peers_.size(), "/uses/", rank_), 1);
  key_prefix_ = c10::str("simccl/", peers_.size(), "/", generation, "/");
  auto* bytes = reinterpret_cast<const uint8_t*>(&own_);
  store_->set(c10::str(key_prefix_, rank_), std::vector<uint8_t>(bytes, bytes + sizeof(own_)));
}

void Wire::check(int peer, Clock::time_point start) const {
  if (is_aborted) throw Interruption(Interruption::kAborted, "the communicator was aborted");
  auto limit = timeout.load();
  if (std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start) < limit) return;
  throw Interruption(Interruption::kTimeout,
                     c10::str("simccl: Watchdog caught collective operation timeout: the call ran "
                              "for ",
                              limit.count(), " milliseconds before timing out, waiting for rank ",
                              peer, " of the group"));
}

Mailbox Wire::find(int peer, Clock::time_point start) {
  std::unique_lock lock(mutex_);
  if (peers_.at(peer)) return *peers_[peer];
  lock.unlock();
  // A store's own wait would keep the process's other threads from using the store.
  std::string key = c10::str(key_prefix_, peer);
  for (int pause = 1; !store_->check({key}); pause = std::min(2 * pause, 50)) {
    check(peer, start);
    std::this_thread::sleep_for(std::chrono::milliseconds(pause));
  }
  std::vector<uint8_t> bytes = store_->get(key);
  TORCH_CHECK(bytes.size() == sizeof(Mailbox), "simccl: the store has something else at ", key);
  lock.lock();
  std::memcpy(&peers_[peer].emplace(), bytes.data(), bytes.size());
  return *peers_[peer];
}

void Wire::send(int peer, Envelope envelope, const void* data, Clock::time_point start) {
  check(peer, start);
  envelope.rank = rank_;
  if (!post(find(peer, start), envelope, data, [&] { check(peer, start); })) peer_is_gone(peer);
}

Letter Wire::receive(int peer, int channel, Clock::time_point start) {
  auto letter = collect(own_, find(peer, start), peer, channel, [&] { check(peer, start); });
  if (!letter) peer_is_gone(peer);
  return std::move(*letter);
}

}  // namespace simccl
