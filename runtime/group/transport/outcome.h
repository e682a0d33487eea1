#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace shardwright {

/// The exit status of a job that the library has to end.
inline constexpr int kFatalStatus = 2;

/// A message of the protocol between ranks: a result, an error, or a signal.
struct Outcome {
  enum class Kind : char {
    result,
    heartbeat,
    stop,       ///< The round has failed, so stop working. The text may say why.
    cancelled,  ///< Stopped as told.
    error,
    io_error,
    format_error,
    policy_error,
    mismatch_error,
    usage_error,
  };
  Kind kind = Kind::result;
  std::string text;
  /// Up the tree: a rank of this subtree has aborted NCCL. Down: some rank has, so all must.
  bool aborts_nccl = false;
  /// How many rounds the round is inside of: the least of the subtree, or of all ranks.
  std::uint8_t depth = 0;

  /// Within a catch block: what was caught.
  static Outcome of_current_exception();
  static Outcome decode(std::string bytes);
  std::string encode() const {
    return text + static_cast<char>(depth) + static_cast<char>(aborts_nccl) +
           static_cast<char>(kind);
  }
  bool is_error() const { return kind >= Kind::error; }
  [[noreturn]] void raise() const;
};

/// Thrown into a rank's work when its round has failed elsewhere. Not a std::exception, so that
/// nothing on the way takes it for the cause.
struct Cancelled {};

/// "rank 3" or "ranks 0-2, 7", shortened if long.
std::string describe_ranks(std::span<const int> ascending);

}  // namespace shardwright
