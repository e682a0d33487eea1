#include "runtime/group/transport/outcome.h"

#include <new>

#include <shardwright/error.h>

namespace shardwright {

Outcome Outcome::of_current_exception() {
  try {
    throw;
  } catch (const Cancelled&) {
    return {Kind::cancelled, {}};
  } catch (const IoError& error) {
    return {Kind::io_error, error.what()};
  } catch (const FormatError& error) {
    return {Kind::format_error, error.what()};
  } catch (const PolicyError& error) {
    return {Kind::policy_error, error.what()};
  } catch (const MismatchError& error) {
    return {Kind::mismatch_error, error.what()};
  } catch (const UsageError& error) {
    return {Kind::usage_error, error.what()};
  } catch (const std::bad_alloc&) {
    return {Kind::error, "out of memory"};
  } catch (const std::exception& error) {
    return {Kind::error, error.what()};
  } catch (...) {
    return {Kind::error, "an exception of unknown type"};
  }
}

Outcome Outcome::decode(std::string bytes) {
  const auto kind = static_cast<Kind>(bytes.back());
  bytes.pop_back();
  const bool aborts_nccl = bytes.back() != 0;
  bytes.pop_back();
  const auto depth = static_cast<std::uint8_t>(bytes.back());
  bytes.pop_back();
  return {kind, std::move(bytes), aborts_nccl, depth};
}

void Outcome::raise() const {
  switch (kind) {
    case Kind::cancelled:
      throw Cancelled{};
    case Kind::io_error:
      throw IoError(text);
    case Kind::format_error:
      throw FormatError(text);
    case Kind::policy_error:
      throw PolicyError(text);
    case Kind::mismatch_error:
      throw MismatchError(text);
    case Kind::usage_error:
      throw UsageError(text);
    default:
      throw Error(text);
  }
}

}  // namespace shardwright
