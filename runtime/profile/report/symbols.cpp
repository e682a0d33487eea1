#include "runtime/profile/report/symbols.h"

#include <cxxabi.h>
#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "runtime/profile/record/imports.h"

namespace shardwright::profile {
namespace {

// Reads no separate debug files: libdw's own search for them may wait for a debuginfod server.
const Dwfl_Callbacks kOnlyTheBinaries{dwfl_linux_proc_find_elf,
                                      [](Dwfl_Module*, void**, const char*, Dwarf_Addr, const char*,
                                         const char*, GElf_Word, char**) { return -1; },
                                      nullptr, nullptr};

// What lies at a range of addresses: a function, a compilation unit or an inlined call.
template <class T>
struct Covering {
  AddressRange range;
  T value;
};

template <class T>
void sort_by_address(std::vector<Covering<T>>& items) {
  std::ranges::sort(items, {}, [](const Covering<T>& item) { return item.range.begin; });
}

template <class T>
T* find_covering(std::vector<Covering<T>>& sorted, std::uintptr_t address) {
  auto after = std::ranges::upper_bound(sorted, address, {},
                                        [](const Covering<T>& item) { return item.range.begin; });
  return after != sorted.begin() && (--after)->range.contains(address) ? &after->value : nullptr;
}

void append_ranges(Dwarf_Die die, std::vector<Covering<Dwarf_Die>>& ranges) {
  Dwarf_Addr base = 0;
  Dwarf_Addr begin = 0;
  Dwarf_Addr end = 0;
  for (std::ptrdiff_t next = 0; (next = dwarf_ranges(&die, next, &base, &begin, &end)) > 0;) {
    // Code that the linker dropped is left at 0.
    if (begin != 0) ranges.push_back({{begin, end}, die});
  }
}

// Outer calls come before those inlined in them.
void append_inlined_calls(Dwarf_Die parent, std::vector<Covering<Dwarf_Die>>& calls) {
  Dwarf_Die child;
  for (int end = dwarf_child(&parent, &child); end == 0; end = dwarf_siblingof(&child, &child)) {
    if (dwarf_tag(&child) == DW_TAG_inlined_subroutine) append_ranges(child, calls);
    append_inlined_calls(child, calls);
  }
}

std::string function_name(const char* symbol) {
  if (!std::string_view(symbol).starts_with("_Z")) return symbol;
  const std::unique_ptr<char, decltype(&std::free)> demangled(
      abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr), std::free);
  return demangled ? plain_name(demangled.get()) : symbol;
}

std::string name_of_call(Dwarf_Die& call) {
  Dwarf_Attribute attribute;
  const char* name = dwarf_formstring(dwarf_attr_integrate(&call, DW_AT_linkage_name, &attribute));
  if (name != nullptr) return function_name(name);
  name = dwarf_diename(&call);
  return name != nullptr ? plain_name(name) : "?";
}

Dwarf_Word number_in(Dwarf_Die& die, int name) {
  Dwarf_Attribute attribute;
  Dwarf_Word number = 0;
  dwarf_formudata(dwarf_attr(&die, name, &attribute), &number);
  return number;
}

void set_source(StackFrame& frame, Dwarf_Die& unit, const char* file, int line) {
  if (file == nullptr || line <= 0) return;
  Dwarf_Attribute attribute;
  const char* folder = dwarf_formstring(dwarf_attr(&unit, DW_AT_comp_dir, &attribute));
  frame.file = file[0] == '/' || folder == nullptr ? file : std::string(folder) + "/" + file;
  frame.line = line;
}

// A sorted index of one binary. libdw would search all of its symbols for each address, and PyTorch
// has half a million.
class Binary {
 public:
  explicit Binary(Dwfl_Module* module)
      : path_(dwfl_module_info(module, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
                               nullptr)) {
    for (int i = 0, count = dwfl_module_getsymtab(module); i < count; ++i) {
      GElf_Sym symbol;
      GElf_Addr address = 0;
      const char* name =
          dwfl_module_getsym_info(module, i, &symbol, &address, nullptr, nullptr, nullptr);
      if (name != nullptr && GELF_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_size > 0)
        functions_.push_back({{address, address + symbol.st_size}, name});
    }
    for (Dwarf_Die* unit = nullptr; (unit = dwfl_module_nextcu(module, unit, &bias_)) != nullptr;)
      append_ranges(*unit, units_);
    sort_by_address(functions_);
    sort_by_address(units_);
  }

  std::vector<StackFrame> frames_at(std::uintptr_t address) {
    const char* const* symbol = find_covering(functions_, address);
    std::vector<StackFrame> frames{
        {.name = symbol != nullptr ? function_name(*symbol) : "?", .binary = path_}};
    address -= bias_;
    Dwarf_Die* unit = find_covering(units_, address);
    Dwarf_Files* files = nullptr;
    if (unit == nullptr || dwarf_getsrcfiles(unit, &files, nullptr) != 0) return frames;

    const auto [calls, is_new] = inlined_calls_.try_emplace(dwarf_dieoffset(unit));
    if (is_new) append_inlined_calls(*unit, calls->second);
    for (auto& [range, call] : calls->second) {
      if (!range.contains(address)) continue;
      set_source(frames.back(), *unit,
                 dwarf_filesrc(files, number_in(call, DW_AT_call_file), nullptr, nullptr),
                 static_cast<int>(number_in(call, DW_AT_call_line)));
      frames.push_back({.name = name_of_call(call), .binary = path_});
    }
    Dwarf_Line* row = dwarf_getsrc_die(unit, address);
    if (int line = 0; dwarf_lineno(row, &line) == 0)
      set_source(frames.back(), *unit, dwarf_linesrc(row, nullptr, nullptr), line);
    return frames;
  }

 private:
  std::string path_;
  Dwarf_Addr bias_ = 0;
  std::vector<Covering<const char*>> functions_;
  std::vector<Covering<Dwarf_Die>> units_;
  std::map<Dwarf_Off, std::vector<Covering<Dwarf_Die>>> inlined_calls_;
};

}  // namespace

struct Symbols::State {
  std::unique_ptr<Dwfl, decltype(&dwfl_end)> process{dwfl_begin(&kOnlyTheBinaries), dwfl_end};
  std::map<Dwfl_Module*, Binary> binaries;
  std::unordered_map<std::uintptr_t, std::vector<StackFrame>> known;
};

Symbols::Symbols() : state_(std::make_unique<State>()) {
  if (!state_->process) throw std::bad_alloc();
  dwfl_linux_proc_report(state_->process.get(), getpid());
  dwfl_report_end(state_->process.get(), nullptr, nullptr);
}

Symbols::~Symbols() = default;

const std::vector<StackFrame>& Symbols::frames_at(std::uintptr_t return_address) {
  std::vector<StackFrame>& frames = state_->known[return_address];
  if (!frames.empty()) return frames;
  const std::uintptr_t call = return_address - 1;
  Dwfl_Module* module = dwfl_addrmodule(state_->process.get(), call);
  if (module == nullptr) return frames = {{StackFrame::Kind::native, "?"}};
  return frames = state_->binaries.try_emplace(module, module).first->second.frames_at(call);
}

std::string plain_name(std::string_view demangled) {
  constexpr std::string_view kOperator = "operator";
  constexpr std::string_view kUnnamed = "(anonymous namespace)::";
  std::string name;
  bool is_operator = false;
  int depth = 0;
  for (std::string_view rest = demangled; !rest.empty();) {
    std::size_t length = 1;
    if (rest.starts_with(kUnnamed)) {
      length = kUnnamed.size();
    } else if (rest.starts_with(kOperator)) {
      // The signs in an operator's name are not brackets.
      const std::string_view after = rest.substr(kOperator.size());
      length =
          kOperator.size() +
          (after.starts_with("()") ? 2 : std::min(after.find_first_not_of("<>=-"), after.size()));
      if (depth == 0) name += rest.substr(0, length);
      is_operator |= depth == 0;
    } else if (rest[0] == '<' || rest[0] == '(') {
      ++depth;
    } else if (rest[0] == '>' || rest[0] == ')') {
      depth = std::max(depth - 1, 0);
    } else if (rest.starts_with("[abi:") || rest.starts_with(" [clone")) {
      length = std::min(rest.find(']'), rest.size() - 1) + 1;
    } else if (rest.starts_with(" const::") || rest.starts_with(" const ") || rest == " const") {
      length = std::string_view(" const").size();
    } else if (rest == " &" || rest == " &&") {
      break;
    } else if (rest.starts_with(" <")) {
      // This space only parts an operator's signs from its template arguments.
    } else if (depth == 0 && rest[0] == ' ' && !is_operator) {
      name.clear();  // That was the return type.
    } else if (depth == 0) {
      name += rest[0];
    }
    rest.remove_prefix(length);
  }
  return name;
}

}  // namespace shardwright::profile
