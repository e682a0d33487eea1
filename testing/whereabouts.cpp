#include "testing/whereabouts.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <sstream>
#include <thread>

namespace shardwright::kit {
namespace {

// The handler and the kernel's return path from it.
constexpr int kHandlerFrames = 2;

std::array<void*, 128> frames;
std::atomic<int> depth;

void record_stack(int) { depth = backtrace(frames.data(), frames.size()); }

std::string function_name(const char* symbol) {
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  const std::string name = demangled ? demangled.get() : symbol;
  return name.substr(0, name.find_first_of("(["));
}

}  // namespace

std::string whereabouts_of(pthread_t thread) {
  backtrace(frames.data(), 1);  // Its first call loads a library, which a handler must not do.
  std::signal(SIGURG, record_stack);
  pthread_kill(thread, SIGURG);
  for (int tries = 0; depth == 0 && tries < 100; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  std::ostringstream text;
  const char* callee = nullptr;
  for (int frame = kHandlerFrames; frame < depth; ++frame) {
    Dl_info info{};
    link_map* object = nullptr;
    if (dladdr1(frames[frame], &info, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP) == 0) {
      continue;
    }
    const bool is_the_program = object->l_name[0] == '\0';
    if (!is_the_program) {
      if (info.dli_sname != nullptr) callee = info.dli_sname;
      continue;
    }
    text << (callee != nullptr ? "in " + function_name(callee) + ", called from " : "running at ")
         << program_invocation_short_name << "+0x" << std::hex
         << reinterpret_cast<std::uintptr_t>(frames[frame]) - object->l_addr - 1;
    return text.str();
  }
  return "still in it";
}

}  // namespace shardwright::kit
