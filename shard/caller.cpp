#include "shard/caller.h"

#include <atomic>

namespace shardwright {
namespace {

std::atomic<Interface> current_interface = Interface::cpp;

}  // namespace

void set_interface(Interface interface) { current_interface = interface; }

std::string_view for_caller(const Advice& advice) {
  const Interface interface = current_interface;
  if (interface == Interface::command) return advice.command;
  return interface == Interface::python ? advice.python : advice.cpp;
}

}  // namespace shardwright
