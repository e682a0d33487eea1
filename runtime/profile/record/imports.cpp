#include "runtime/profile/record/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <string>

namespace shardwright::profile {
namespace {

#if defined(__aarch64__)
constexpr std::uint32_t kCallSlot = R_AARCH64_JUMP_SLOT;
constexpr std::uint32_t kAddressSlot = R_AARCH64_GLOB_DAT;
#else
constexpr std::uint32_t kCallSlot = R_X86_64_JUMP_SLOT;
constexpr std::uint32_t kAddressSlot = R_X86_64_GLOB_DAT;
#endif

struct LoadedObject {
  std::string path;
  std::uintptr_t base = 0;
  const Elf64_Dyn* dynamic = nullptr;
  AddressRange range{UINTPTR_MAX, 0};
  AddressRange read_only;
};

LoadedObject describe_object(const dl_phdr_info& info) {
  const std::uintptr_t page_mask = ~static_cast<std::uintptr_t>(getpagesize() - 1);
  LoadedObject object{info.dlpi_name, info.dlpi_addr};
  for (const Elf64_Phdr& segment : std::span(info.dlpi_phdr, info.dlpi_phnum)) {
    const std::uintptr_t begin = info.dlpi_addr + segment.p_vaddr;
    const std::uintptr_t end = begin + segment.p_memsz;
    if (segment.p_type == PT_DYNAMIC) object.dynamic = reinterpret_cast<const Elf64_Dyn*>(begin);
    if (segment.p_type == PT_GNU_RELRO) object.read_only = {begin & page_mask, end & page_mask};
    if (segment.p_type == PT_LOAD)
      object.range = {std::min(object.range.begin, begin), std::max(object.range.end, end)};
  }
  return object;
}

// In the order in which the loader searches them, so the program comes first.
std::vector<LoadedObject> loaded_objects() {
  std::vector<LoadedObject> objects;
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t, void* found) {
        static_cast<std::vector<LoadedObject>*>(found)->push_back(describe_object(*info));
        return 0;
      },
      &objects);
  return objects;
}

std::uint64_t count_of_loads() {
  std::uint64_t count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t, void* found) {
        *static_cast<std::uint64_t*>(found) = info->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

// Returns a handle that keeps the object loaded, or null if it has gone. The loader lists an object
// before it has filled in its GOT, and dlopen waits until it has.
void* pin(const LoadedObject& object) {
  void* handle =
      dlopen(object.path.empty() ? nullptr : object.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return nullptr;
  link_map* map = nullptr;
  if (dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 && map->l_ld == object.dynamic) return handle;
  dlclose(handle);
  return nullptr;
}

std::uintptr_t dynamic_value(const LoadedObject& object, Elf64_Sxword tag) {
  for (const Elf64_Dyn* entry = object.dynamic; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

template <class T>
const T* dynamic_table(const LoadedObject& object, Elf64_Sxword tag) {
  const std::uintptr_t address = dynamic_value(object, tag);
  if (address == 0) return nullptr;
  // The loader makes these addresses absolute only if the dynamic section is writable.
  return reinterpret_cast<const T*>(object.range.contains(address) ? address
                                                                   : object.base + address);
}

std::span<const Elf64_Rela> relocations(const LoadedObject& object, Elf64_Sxword table,
                                        Elf64_Sxword size) {
  return {dynamic_table<Elf64_Rela>(object, table),
          dynamic_value(object, size) / sizeof(Elf64_Rela)};
}

std::vector<RedirectedImports::Slot> slots_to_redirect(
    const LoadedObject& object, const std::unordered_map<std::string_view, Redirection>& by_name) {
  const auto* symbols = dynamic_table<Elf64_Sym>(object, DT_SYMTAB);
  const auto* names = dynamic_table<char>(object, DT_STRTAB);
  std::vector<RedirectedImports::Slot> slots;
  for (const auto table :
       {relocations(object, DT_JMPREL, DT_PLTRELSZ),
        relocations(object, DT_RELA, DT_RELASZ).subspan(dynamic_value(object, DT_RELACOUNT))}) {
    for (const Elf64_Rela& relocation : table) {
      const std::uint32_t type = ELF64_R_TYPE(relocation.r_info);
      if (type != kCallSlot && type != kAddressSlot) continue;
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if (ELF64_ST_TYPE(symbol.st_info) == STT_OBJECT) continue;
      const auto found = by_name.find(names + symbol.st_name);
      if (found == by_name.end() || object.range.contains(found->second.except_in)) continue;
      auto** slot = reinterpret_cast<void**>(object.base + relocation.r_offset);
      // Until its first call, a lazily bound slot points to a stub in the object itself.
      const bool is_unbound = type == kCallSlot && object.range.contains(*slot) &&
                              *slot != reinterpret_cast<void*>(object.base + symbol.st_value);
      // A library that is bound to an allocator of its own must stay with it.
      if (is_unbound || *slot == found->second.original)
        slots.push_back({slot, *slot, found->second.replacement});
    }
  }
  return slots;
}

// Gives each slot its other value, so a second call undoes the first.
void swap_slots(RedirectedImports::Object& object) {
  if (object.slots.empty()) return;
  auto* const pages = reinterpret_cast<void*>(object.read_only.begin);
  const std::size_t size = object.read_only.end - object.read_only.begin;
  if (mprotect(pages, size, PROT_READ | PROT_WRITE) != 0) return;
  for (auto& [address, value, other_value] : object.slots) {
    // MPI's transports redirect some of these too, and what they have set since must stay.
    void* expected = value;
    std::atomic_ref(*address).compare_exchange_strong(expected, other_value);
    std::swap(value, other_value);
  }
  mprotect(pages, size, PROT_READ);
}

}  // namespace

AddressRange object_holding(const void* address) {
  for (const LoadedObject& object : loaded_objects()) {
    if (object.range.contains(address)) return object.range;
  }
  return {};
}

void* definition_of(const char* name) {
  void* address = dlsym(RTLD_DEFAULT, name);
  const std::vector<LoadedObject> objects = loaded_objects();
  if (!objects[0].range.contains(address)) return address;
  // For a function that it only imports, a program at a fixed address exports its own stub. That
  // would lead back to the replacement, so the real definition is looked for in the libraries.
  Dl_info info{};
  void* symbol = nullptr;
  dladdr1(address, &info, &symbol, RTLD_DL_SYMENT);
  if (symbol != nullptr && static_cast<Elf64_Sym*>(symbol)->st_shndx != SHN_UNDEF) return address;
  for (const LoadedObject& object : std::span(objects).subspan(1)) {
    void* handle = pin(object);
    if (handle == nullptr) continue;
    address = dlsym(handle, name);
    dlclose(handle);
    if (object.range.contains(address)) return address;
  }
  return nullptr;
}

RedirectedImports::RedirectedImports(std::span<const Redirection> redirections) {
  for (const Redirection& redirection : redirections) {
    if (redirection.original != nullptr) by_name_.emplace(redirection.name, redirection);
  }
  catch_up();
}

RedirectedImports::~RedirectedImports() {
  for (Object& object : objects_) swap_slots(object);
  for (const Object& object : objects_) dlclose(object.handle);
}

void RedirectedImports::catch_up() {
  const std::uint64_t loads = count_of_loads();
  if (loads == loads_) return;
  loads_ = loads;
  for (const LoadedObject& object : loaded_objects()) {
    const bool is_loader = object.range.contains(getauxval(AT_BASE));
    if (is_loader || object.dynamic == nullptr || seen_.contains(object.dynamic)) continue;
    void* handle = pin(object);
    if (handle == nullptr) continue;
    seen_.insert(object.dynamic);
    objects_.push_back({handle, object.read_only, slots_to_redirect(object, by_name_)});
    swap_slots(objects_.back());
  }
}

}  // namespace shardwright::profile
