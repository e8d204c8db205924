#include "transport.h"

#include <c10/util/Exception.h>
#include <c10/util/error.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <utility>

namespace simccl {
namespace {

// How soon a timeout, an abort or a peer's death is noticed.
constexpr std::chrono::milliseconds kTick(50);

struct Header {
  uint64_t to, from, mailbox;
  Envelope envelope;
};

int checked(int result) {
  TORCH_CHECK(result >= 0, "simccl: cannot use a socket: ", c10::utils::str_error(errno));
  return result;
}

int new_socket(int kind) {
  int descriptor = checked(socket(AF_INET, kind, 0));
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  return descriptor;
}

sockaddr_in address_of(int descriptor) {
  sockaddr_in address{};
  socklen_t length = sizeof(address);
  checked(getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &length));
  return address;
}

// Loopback, unless the launcher says that some ranks are on other machines.
in_addr own_host() {
  const char *here = std::getenv("LOCAL_WORLD_SIZE"), *all = std::getenv("WORLD_SIZE");
  const char* master = std::getenv("MASTER_ADDR");
  addrinfo hints{}, *found = nullptr;
  hints.ai_family = AF_INET;
  in_addr host{htonl(INADDR_LOOPBACK)};
  if (here && all && master && std::atoi(here) < std::atoi(all) &&
      getaddrinfo(master, "1", &hints, &found) == 0) {
    // Connecting a datagram socket sends nothing, and only picks the route.
    int probe = new_socket(SOCK_DGRAM);
    if (connect(probe, found->ai_addr, found->ai_addrlen) == 0) host = address_of(probe).sin_addr;
    close(probe);
    freeaddrinfo(found);
  }
  return host;
}

// We only write to these, so one that can be read has been closed.
struct Outgoing {
  std::timed_mutex writing;
  // The rest of a letter whose sender gave up, without which no later one could be read.
  std::string unsent;
  std::atomic<int> descriptor = -1;
  std::atomic<bool> is_closed = false;
  // Closed, and all that the peer sent has been read.
  bool is_gone = false;
};

struct Incoming {
  int descriptor;
  uint64_t sender = 0;
  Header header{};
  std::unique_ptr<char[]> data{};
  size_t received = 0;
};

struct Transport {
  pid_t process = getpid();
  int listener = new_socket(SOCK_STREAM);
  Mailbox last_opened{};
  std::list<Incoming> incoming;
  // For the rest.
  std::mutex mutex;
  std::condition_variable news;
  std::map<uint64_t, Outgoing> outgoing;
  std::map<uint64_t, std::map<std::pair<int, int>, std::deque<Letter>>> mailboxes;

  Transport() {
    sockaddr_in wanted{};
    wanted.sin_family = AF_INET;
    wanted.sin_addr = own_host();
    checked(bind(listener, reinterpret_cast<sockaddr*>(&wanted), sizeof(wanted)));
    checked(listen(listener, SOMAXCONN));
    fcntl(listener, F_SETFL, O_NONBLOCK);
    std::random_device random;
    last_opened = {address_of(listener), uint64_t(random()) << 32 | random(), 0};
    std::thread([this] {
      while (true) serve();
    }).detach();
  }

  void serve() {
    std::vector<pollfd> watched{{listener, POLLIN, 0}};
    for (auto& connection : incoming) watched.push_back({connection.descriptor, POLLIN, 0});
    size_t first_peer = watched.size();
    std::vector<std::pair<uint64_t, Outgoing*>> peers, closed;
    std::unique_lock lock(mutex);
    for (auto& [secret, peer] : outgoing) {
      if (peer.is_closed && !peer.is_gone) closed.emplace_back(secret, &peer);
      if (peer.is_closed || peer.descriptor < 0) continue;
      peers.emplace_back(secret, &peer);
      watched.push_back({peer.descriptor, POLLIN, 0});
    }
    lock.unlock();
    poll(watched.data(), watched.size(), kTick.count());
    for (size_t i = 0; i < peers.size(); ++i) {
      if (watched[first_peer + i].revents) peers[i].second->is_closed = true;
    }

    // A peer's last letters may be in a connection that is new to us.
    if (watched[0].revents || !closed.empty()) {
      for (int descriptor; (descriptor = accept(listener, nullptr, nullptr)) >= 0;) {
        fcntl(descriptor, F_SETFD, FD_CLOEXEC);
        incoming.push_back({descriptor});
      }
    }
    size_t index = 0;
    incoming.remove_if([&](Incoming& connection) {
      bool may_have_data = ++index >= first_peer || watched[index].revents;
      if (!may_have_data || drain(connection)) return false;
      close(connection.descriptor);
      return true;
    });
    lock.lock();
    for (auto [secret, peer] : closed) {
      peer->is_gone = std::ranges::count(incoming, secret, &Incoming::sender) == 0;
    }
    lock.unlock();
    news.notify_all();
  }

  // Reads all that has come. False once the connection is of no more use.
  bool drain(Incoming& connection) {
    auto& [descriptor, sender, header, data, received] = connection;
    while (true) {
      char* target = data ? data.get() : reinterpret_cast<char*>(&header);
      size_t length = data ? header.envelope.bytes : sizeof(Header);
      if (received < length) {
        ssize_t count = recv(descriptor, target + received, length - received, MSG_DONTWAIT);
        if (count <= 0) return count < 0 && (errno == EAGAIN || errno == EINTR);
        received += count;
        continue;
      }
      received = 0;
      if (!data) {
        if (header.to != last_opened.secret) return false;
        sender = header.from;
        data.reset(new char[header.envelope.bytes]);
        continue;
      }
      Letter letter{header.envelope, std::move(data)};
      std::lock_guard lock(mutex);
      if (auto found = mailboxes.find(header.mailbox); found != mailboxes.end()) {
        found->second[{header.envelope.rank, header.envelope.channel}].push_back(std::move(letter));
      }
    }
  }

  Outgoing& connection_to(const Mailbox& peer) {
    std::unique_lock lock(mutex);
    Outgoing& connection = outgoing[peer.secret];
    lock.unlock();
    if (connection.descriptor >= 0) return connection;
    std::lock_guard writing(connection.writing);
    if (connection.descriptor < 0) {
      int descriptor = new_socket(SOCK_STREAM), on = 1;
      setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
      auto* address = reinterpret_cast<const sockaddr*>(&peer.address);
      int result;
      do {
        result = connect(descriptor, address, sizeof(peer.address));
      } while (result < 0 && (errno == EINTR || errno == EALREADY));
      connection.is_closed = result < 0 && errno != EISCONN;
      connection.descriptor = descriptor;
    }
    return connection;
  }
};

// Never destroyed, since its thread outlives the interpreter. A fork has no such thread.
Transport* transport = nullptr;

}  // namespace

Mailbox open_mailbox() {
  static std::mutex starting;
  std::lock_guard only_one(starting);
  if (!transport || transport->process != getpid()) transport = new Transport;
  std::lock_guard lock(transport->mutex);
  transport->mailboxes[++transport->last_opened.number];
  return transport->last_opened;
}

void close_mailbox(const Mailbox& own) {
  if (transport->process != getpid() || own.secret != transport->last_opened.secret) return;
  std::lock_guard lock(transport->mutex);
  transport->mailboxes.erase(own.number);
}

bool post(const Mailbox& to, const Envelope& envelope, const void* data,
          const std::function<void()>& check) {
  Outgoing& connection = transport->connection_to(to);
  std::unique_lock writing(connection.writing, std::defer_lock);
  while (!writing.try_lock_for(kTick)) check();
  Header header{to.secret, transport->last_opened.secret, to.number, envelope};
  std::string earlier = std::exchange(connection.unsent, {});
  iovec parts[] = {{earlier.data(), earlier.size()},
                   {&header, sizeof(header)},
                   {const_cast<void*>(data), envelope.bytes}};
  msghdr message{};
  message.msg_iov = parts;
  message.msg_iovlen = std::size(parts);
  while (true) {
    ssize_t count = sendmsg(connection.descriptor, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count < 0 && errno != EINTR && errno != EAGAIN) return false;
    for (size_t left = std::max<ssize_t>(count, 0); auto& part : parts) {
      size_t sent = std::min(left, part.iov_len);
      part = {static_cast<char*>(part.iov_base) + sent, part.iov_len - sent};
      left -= sent;
    }
    if (parts[1].iov_len + parts[2].iov_len == 0) return true;
    pollfd room{connection.descriptor, POLLOUT, 0};
    poll(&room, 1, kTick.count());
    try {
      check();
    } catch (...) {
      for (auto& part : parts)
        connection.unsent.append(static_cast<char*>(part.iov_base), part.iov_len);
      throw;
    }
  }
}

std::optional<Letter> collect(const Mailbox& own, const Mailbox& from, int rank, int channel,
                              const std::function<void()>& check) {
  Outgoing& peer = transport->connection_to(from);
  std::unique_lock lock(transport->mutex);
  auto& letters = transport->mailboxes.at(own.number)[{rank, channel}];
  while (letters.empty()) {
    if (peer.is_gone) return std::nullopt;
    check();
    transport->news.wait(lock);
  }
  Letter letter = std::move(letters.front());
  letters.pop_front();
  return letter;
}

}  // namespace simccl
