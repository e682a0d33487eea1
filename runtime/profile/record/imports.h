#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace shardwright::profile {

struct AddressRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  bool contains(std::uintptr_t address) const { return begin <= address && address < end; }
  bool contains(const void* address) const {
    return contains(reinterpret_cast<std::uintptr_t>(address));
  }
};

/// Where the program or library that holds `address` is loaded.
AddressRange object_holding(const void* address);
/// The function that calls of this name reach; null if there is none.
void* definition_of(const char* name);

struct Redirection {
  const char* name;
  void* replacement;
  void* original;
  /// Leaves alone the library that holds this address, if there is one.
  const void* except_in = nullptr;
};

/// Replaces functions in a running process, without a preload. The program and each library call
/// imported functions through a table of addresses, the global offset table (GOT). This overwrites
/// the slots of some functions there, and restores them in its destructor, so that nothing is left
/// to cost time. Until then it keeps those libraries loaded. For one thread at a time.
class RedirectedImports {
 public:
  explicit RedirectedImports(std::span<const Redirection> redirections);
  RedirectedImports(const RedirectedImports&) = delete;
  RedirectedImports& operator=(const RedirectedImports&) = delete;
  ~RedirectedImports();

  /// Redirects the libraries that have been loaded since. Quick if there are none.
  void catch_up();

  /// A slot of a GOT, the value that it has, and the one that the next swap gives it.
  struct Slot {
    void** address;
    void* value;
    void* other_value;
  };
  /// The program or a library.
  struct Object {
    void* handle;
    AddressRange read_only;
    std::vector<Slot> slots;
  };

 private:
  std::unordered_map<std::string_view, Redirection> by_name_;
  std::unordered_set<const void*> seen_;
  std::vector<Object> objects_;
  std::uint64_t loads_ = 0;
};

}  // namespace shardwright::profile
