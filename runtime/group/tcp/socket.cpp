#include "runtime/group/tcp/socket.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <memory>
#include <system_error>

#include "shard/fail.h"

namespace shardwright {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

[[noreturn]] void fail_socket(std::string_view action) {
  fail<Error>("cannot {}: {}", action, std::generic_category().message(errno));
}

std::shared_ptr<addrinfo> resolve(const char* host, int port) {
  const addrinfo wish{.ai_flags = AI_PASSIVE, .ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(host, std::to_string(port).c_str(), &wish, &found); code != 0)
    fail<Error>("cannot find the host {}: {}", quote(host != nullptr ? host : ""),
                gai_strerror(code));
  return {found, freeaddrinfo};
}

template <class Byte>
bool advance(std::span<Byte>& bytes, ssize_t moved) {
  if (moved > 0) bytes = bytes.subspan(moved);
  return moved > 0 || (moved < 0 && (errno == EAGAIN || errno == EINTR));
}

}  // namespace

Socket::Socket(int descriptor) : descriptor_(descriptor) {
  if (descriptor < 0) fail_socket("open a socket");
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Socket Socket::listen(bool is_local) {
  const auto place = resolve(is_local ? "127.0.0.1" : nullptr, 0);
  Socket made(socket(AF_INET, SOCK_STREAM | kSocketFlags, 0));
  if (bind(made.descriptor_, place->ai_addr, place->ai_addrlen) != 0 ||
      ::listen(made.descriptor_, SOMAXCONN) != 0)
    fail_socket("listen for other ranks");
  return made;
}

Socket Socket::connect(const std::string& host, int port) {
  const auto place = resolve(host.c_str(), port);
  Socket made(socket(AF_INET, SOCK_STREAM | kSocketFlags, 0));
  const int on = 1;
  setsockopt(made.descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  if (::connect(made.descriptor_, place->ai_addr, place->ai_addrlen) != 0 && errno != EINPROGRESS)
    fail_socket("connect to " + printable(host));
  return made;
}

int Socket::port() const {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  getsockname(descriptor_, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin_port);
}

std::optional<Socket> Socket::accept() const {
  const int accepted = accept4(descriptor_, nullptr, nullptr, kSocketFlags);
  if (accepted < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED))
    return std::nullopt;
  return Socket(accepted);
}

bool Socket::write(std::span<const std::byte>& bytes) const {
  return bytes.empty() ||
         advance(bytes, send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

bool Socket::read(std::span<std::byte>& bytes) const {
  return bytes.empty() || advance(bytes, recv(descriptor_, bytes.data(), bytes.size(), 0));
}

}  // namespace shardwright
