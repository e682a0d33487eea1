#pragma once

#include <cstdint>
#include <optional>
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
    cancelled,  ///< From rank 0: stop working. To rank 0: stopped as told.
    error,
    io_error,
    format_error,
    policy_error,
    mismatch_error,
    usage_error,
  };
  Kind kind = Kind::result;
  std::string text;
  /// To rank 0: this rank has aborted NCCL. From rank 0: some rank has, so all must.
  bool aborts_nccl = false;
  /// How many rounds the sender's round is inside of. From rank 0: the least of all ranks.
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

/// One error that tells of all among `outcomes`, which are by rank; or nothing if there are none.
std::optional<Outcome> combine_errors(std::span<const Outcome> outcomes);

/// "rank 3" or "ranks 0-2, 7", shortened if long.
std::string describe_ranks(std::span<const int> ascending);

}  // namespace shardwright
