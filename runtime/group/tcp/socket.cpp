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

std::shared_ptr<addrinfo> resolve(const std::string& host, int port) {
  const addrinfo wish{.ai_family = AF_UNSPEC, .ai_socktype = SOCK_STREAM};
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  const std::string name = has_brackets ? host.substr(1, host.size() - 2) : host;
  addrinfo* found = nullptr;
  if (const int code = getaddrinfo(name.c_str(), std::to_string(port).c_str(), &wish, &found);
      code != 0)
    fail<Error>("cannot find the host {}: {}", quote(host), gai_strerror(code));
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
  // One socket of IPv6 serves both families. A kernel may be without IPv6, but always has
  // 127.0.0.1.
  const int for_both = is_local ? -1 : socket(AF_INET6, SOCK_STREAM | kSocketFlags, 0);
  Socket made(for_both >= 0 ? for_both : socket(AF_INET, SOCK_STREAM | kSocketFlags, 0));
  const int off = 0;
  if (for_both >= 0) setsockopt(for_both, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  const auto place = resolve(is_local ? "127.0.0.1" : for_both >= 0 ? "::" : "0.0.0.0", 0);
  if (bind(made.descriptor_, place->ai_addr, place->ai_addrlen) != 0 ||
      ::listen(made.descriptor_, SOMAXCONN) != 0)
    fail_socket("listen for other ranks");
  return made;
}

// A name may have several addresses. Those of IPv4 come first, since a cluster that has them uses
// them, while hosts often have an IPv6 address that leads nowhere.
Socket Socket::connect(const std::string& host, int port) {
  const auto places = resolve(host, port);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* place = places.get(); place != nullptr; place = place->ai_next) {
      if (place->ai_family != family) continue;
      Socket made(socket(family, SOCK_STREAM | kSocketFlags, 0));
      const int on = 1;
      setsockopt(made.descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
      if (::connect(made.descriptor_, place->ai_addr, place->ai_addrlen) == 0 ||
          errno == EINPROGRESS)
        return made;
    }
  }
  fail_socket("connect to " + printable(host));
}

int Socket::port() const {
  sockaddr_in6 address{};  // The port lies at the same place in an address of IPv4.
  socklen_t size = sizeof address;
  getsockname(descriptor_, reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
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
