#pragma once

#include <string_view>
#include <vector>

namespace shardwright {

/// The parts of a name between its dots; at least one.
inline std::vector<std::string_view> components_of(std::string_view name) {
  std::vector<std::string_view> components;
  components.reserve(8);
  for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    components.push_back(name.substr(0, dot));
    name.remove_prefix(dot + 1);
  }
  components.push_back(name);
  return components;
}

/// "a.b.c" gives "a.b", and "a" gives "".
inline std::string_view parent_name(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

inline std::string_view last_component(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

/// Whether `name` is `prefix`, a dot and more. Everything lies below "".
inline bool is_below(std::string_view name, std::string_view prefix) {
  return prefix.empty() ||
         (name.size() > prefix.size() && name[prefix.size()] == '.' && name.starts_with(prefix));
}

/// What follows `prefix` and its dot in a name below it.
inline std::string_view relative_name(std::string_view name, std::string_view prefix) {
  return name.substr(prefix.empty() ? 0 : prefix.size() + 1);
}

/// Whether `name` is something, a dot and `suffix`.
inline bool ends_in(std::string_view name, std::string_view suffix) {
  return name.size() > suffix.size() && name[name.size() - suffix.size() - 1] == '.' &&
         name.ends_with(suffix);
}

inline bool is_number(std::string_view text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string_view::npos;
}

}  // namespace shardwright
