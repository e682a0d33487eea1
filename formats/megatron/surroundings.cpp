// What a Megatron checkpoint says of its model, for policies and for a config.json.
#include <algorithm>

#include "formats/common/json/json.h"
#include "formats/common/malformed.h"
#include "formats/megatron/megatron.h"
#include "shard/tree.h"

namespace shardwright::megatron {
namespace {

bool is_scalar(const Value& value) {
  return value.is<None>() || value.is<bool>() || value.is<std::int64_t>() || value.is<double>() ||
         value.is<std::string>();
}

// These may be written into a new checkpoint, which must name no class. Of an object it is enough
// to know that the argument was set.
Value plain_argument(const Value& value) {
  const auto* items = sequence_in(value);
  if (is_scalar(value) || (items != nullptr && std::ranges::all_of(*items, is_scalar)))
    return value;
  return std::string(value.type_name());
}

void note_number(const std::string& name, const Value& value, Catalog& catalog) {
  if (value.is<bool>()) catalog.surroundings.numbers[name] = value.as<bool>() ? 1 : 0;
  if (value.is<std::int64_t>()) catalog.surroundings.numbers[name] = value.as<std::int64_t>();
}

}  // namespace

void note_arguments(const frameworks::Field& arguments, Catalog& catalog) {
  if (!arguments) return;
  const auto* object = arguments.value().get_if<Object>();
  const Value* items = object != nullptr ? object->parts.find("state") : &arguments.value();
  if (items == nullptr || !items->is<Dict>()) return;
  for (const auto& [key, value] : items->as<Dict>()) {
    catalog.surroundings.arguments[key_name(key)] = plain_argument(value);
    note_number("args." + key_name(key), value, catalog);
  }
}

void note_config(const frameworks::Field& own_item, Catalog& catalog) {
  const frameworks::Field text = own_item[kConfigKey];
  if (!text) return;
  if (!text.value().is<std::string>()) text.refuse("is no text");
  catalog.surroundings.config = text.value().as<std::string>();
  const auto note = [&](const Value& key, const Value& value) {
    note_number(key_name(key), value, catalog);
  };
  try {
    for_each_child(parse_json(catalog.surroundings.config), note);
  } catch (const Malformed& fault) {
    text.refuse(std::string("is not valid JSON: ") + fault.what());
  }
  for (const auto& [key, value] : own_item[kChangesKey].dict()) {
    if (!value.is<bool>() && !value.is<std::int64_t>())
      own_item[kChangesKey][key].refuse("is no integer");
    note(key, value);
    catalog.surroundings.changes[key_name(key)] = value;
  }
}

}  // namespace shardwright::megatron
