#include "formats/torch/pickled_subclasses.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "shard/any_tensor.h"
#include "shard/subclasses.h"
#include "shard/tree.h"

// The text made here must equal the one that ContextText, in Python, makes of a live tensor's
// attributes. Where the two disagree, a file is refused that could have been loaded.
namespace shardwright::torch_save {
namespace {

std::string spell_setting(const Value& value, DType own);

std::string spell_object(const Object& object, DType own) {
  const bool is_torch = object.module == "torch";
  if (object.kind == Object::Kind::global)
    return is_torch && object.name == to_string(own) ? "own" : object.name;
  if (is_torch && object.name == "device") return "device";
  std::string text = is_torch && object.name == "Size" ? "" : object.name;
  for (const DictItem& part : object.parts) {
    if (part.key == Value("args")) {
      for_each_child(part.value, [&](const Value&, const Value& argument) {
        text += "(" + spell_setting(argument, own) + ")";
      });
    } else {
      text += "(" + spell_setting(part.value, own) + ")";
    }
  }
  return is_torch && object.name == "Size" && text.size() > 2 ? text.substr(1, text.size() - 2)
                                                              : text;
}

std::string spell_setting(const Value& value, DType own) {
  if (const auto* object = value.get_if<Object>()) return spell_object(*object, own);
  if (const auto* text = value.get_if<std::string>()) return "'" + *text + "'";
  const bool is_dict = value.is<Dict>();
  if (!is_dict && sequence_in(value) == nullptr) return repr(value);
  std::vector<std::string> items;
  for_each_child(value, [&](const Value& key, const Value& item) {
    items.push_back((is_dict ? key_name(key) + "=" : "") + spell_setting(item, own));
  });
  if (!is_dict) return fmt::format("[{}]", fmt::join(items, ", "));
  std::ranges::sort(items);
  return fmt::format("{{{}}}", fmt::join(items, ", "));
}

}  // namespace

std::optional<Dict> as_parts(pickle::Global type, const Entry& whole, const Dict& attributes) {
  Dict parts;
  Dict settings;
  std::vector<std::string> forms;
  for (const DictItem& item : attributes) {
    if (is_tensor(item.value)) {
      parts[item.key] = item.value;
      forms.push_back(fmt::format("{} {} [{}]", key_name(item.key), to_string(dtype_of(item.value)),
                                  fmt::join(shape_of(item.value), ", ")));
    } else if (contains_tensor(item.value)) {
      return std::nullopt;
    } else if (item.key != Value("_is_param") && !item.value.is<None>()) {
      settings[item.key] = item.value;
    }
  }
  if (parts.empty()) return std::nullopt;
  std::ranges::sort(forms);
  parts[kSubclassKey] = fmt::format("{}{}.{} [{}] with {} of {}", kPickledSubclass,
                                    type.module.substr(0, type.module.find('.')), type.name,
                                    fmt::join(whole.shape, ", "),
                                    spell_setting(settings, whole.dtype), fmt::join(forms, ", "));
  return parts;
}

}  // namespace shardwright::torch_save
