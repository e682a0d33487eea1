#pragma once

#include <memory>
#include <string>

#include "runtime/group/transport/channel.h"

namespace shardwright::kit {

/// From best to worst.
enum class Severity : char { passed, skipped, failed, fatal };

/// What the ranks' watchdogs and rank 0's referee tell each other.
struct Message {
  enum class Kind : char {
    finding,  ///< To rank 0: a failure or a skip.
    arrived,  ///< To rank 0: this rank waits at the meeting point that `text` names.
    verdict,  ///< From rank 0: all have arrived, and these were the findings.
    where,    ///< From rank 0: time is up; what are you doing?
    here,     ///< The answer.
  };
  Kind kind = Kind::finding;
  Severity severity = Severity::passed;
  std::string text;

  void send(Channel& channel, int receiver) const {
    channel.send(receiver,
                 std::make_shared<const std::string>(
                     std::string{static_cast<char>(kind), static_cast<char>(severity)} + text));
  }
  static Message decode(const std::string& bytes) {
    return {static_cast<Kind>(bytes[0]), static_cast<Severity>(bytes[1]), bytes.substr(2)};
  }
};

}  // namespace shardwright::kit
