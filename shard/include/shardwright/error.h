#pragma once

#include <stdexcept>

namespace shardwright {

/// Base of every exception that the library throws. A collective call throws the same type, with
/// the same cause, on every rank.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The operating system refused or failed an operation on a file.
class IoError : public Error {
 public:
  using Error::Error;
};

/// A checkpoint is unknown, truncated or corrupt, or holds something that cannot be carried.
class FormatError : public Error {
 public:
  using Error::Error;
};

/// A policy cannot be parsed or applied. The message gives its file and line.
class PolicyError : public Error {
 public:
  using Error::Error;
};

/// Names, shapes, dtypes or replicas do not agree.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// The caller passed something that cannot be right.
class UsageError : public Error {
 public:
  using Error::Error;
};

}  // namespace shardwright
