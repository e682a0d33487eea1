#pragma once

#include <string>
#include <string_view>
#include <vector>

// A name is a path through a state tree, joined with dots, such as "model.layers.0.weight". The
// parts between the dots are its components. These helpers always compare whole components, so
// "layer1" is no prefix of "layer10.weight".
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

/// "a" and "b" give "a.b"; an empty prefix gives "b".
inline std::string join_name(std::string_view prefix, std::string_view rest) {
  if (prefix.empty()) return std::string(rest);
  std::string name(prefix.size() + 1 + rest.size(), '.');
  prefix.copy(name.data(), prefix.size());
  rest.copy(name.data() + prefix.size() + 1, rest.size());
  return name;
}

/// "a.b.c" gives "a.b", and "a" gives "".
inline std::string_view parent_name(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

/// "a.b.c" gives "c".
inline std::string_view last_component(std::string_view name) {
  return name.substr(name.rfind('.') + 1);
}

/// Whether `name` is `prefix`, a dot and more. Everything lies below "".
inline bool is_below(std::string_view name, std::string_view prefix) {
  return prefix.empty() ||
         (name.size() > prefix.size() && name[prefix.size()] == '.' && name.starts_with(prefix));
}

/// Whether `name` is `prefix` itself or lies below it.
inline bool is_under(std::string_view name, std::string_view prefix) {
  return name == prefix || is_below(name, prefix);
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

/// The `name` of each of `items`, which must outlive the result.
template <class Item>
std::vector<std::string_view> names_of(const std::vector<Item>& items) {
  std::vector<std::string_view> names;
  names.reserve(items.size());
  for (const Item& item : items) names.push_back(item.name);
  return names;
}

}  // namespace shardwright
