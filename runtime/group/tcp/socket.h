#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>

namespace shardwright {

/// A TCP socket on which no call blocks. Failures are Errors.
class Socket {
 public:
  /// On a free port: of loopback if `is_local`, and else of every interface, in IPv4 and IPv6.
  static Socket listen(bool is_local);
  static Socket connect(const std::string& host, int port);
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  int descriptor() const { return descriptor_; }
  int port() const;
  std::optional<Socket> accept() const;
  // These take what has been moved off the front of `bytes`, and return false once the connection
  // has ended.
  bool write(std::span<const std::byte>& bytes) const;
  bool read(std::span<std::byte>& bytes) const;

 private:
  explicit Socket(int descriptor);

  int descriptor_;
};

}  // namespace shardwright
