#pragma once

#include <string_view>

#include "shard/fail.h"

namespace shardwright {

/// A fault found by a parser that sees only bytes. The reader that knows their file catches it and
/// calls blame(), so that no message is prepared for the thousands of headers that are sound.
class Malformed : public FormatError {
 public:
  using FormatError::FormatError;

  [[noreturn]] void blame(std::string_view path) const {
    fail<FormatError>("{}: {}", printable(path), what());
  }
};

}  // namespace shardwright
