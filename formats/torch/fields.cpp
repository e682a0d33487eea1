#include "formats/torch/fields.h"

#include <algorithm>

#include "formats/common/recognize/recognize.h"
#include "formats/frameworks/frameworks.h"
#include "formats/torch/torch_file.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright {
namespace frameworks {
namespace {

const std::vector<Value>* sequence_in(const Value* value) {
  if (value == nullptr) return nullptr;
  if (const auto* list = value->get_if<List>()) return list;
  return value->get_if<Tuple>();
}

// The one argument from which a torch.Size or an enumeration's member is built.
const Value* argument_of(const Value* value) {
  const auto* object = value != nullptr ? value->get_if<Object>() : nullptr;
  const auto* arguments = object != nullptr ? sequence_in(object->parts.find("args")) : nullptr;
  return arguments != nullptr && arguments->size() == 1 ? arguments->data() : value;
}

}  // namespace

Field Field::operator[](const Value& key) const {
  const Value* holder = value_;
  if (holder != nullptr && holder->is<Object>()) holder = holder->as<Object>().parts.find("state");
  const Value* child = nullptr;
  if (const auto* items = sequence_in(holder); items != nullptr && key.is<std::int64_t>()) {
    const auto position = static_cast<std::size_t>(key.as<std::int64_t>());
    child = position < items->size() ? &(*items)[position] : nullptr;
  } else if (holder != nullptr && holder->is<Dict>()) {
    child = holder->as<Dict>().find(key);
  }
  return {child, fmt::format("{}[{}]", place_, repr(key))};
}

void Field::refuse(std::string_view why) const { fail<FormatError>("{}: {}", place_, why); }

const Value& Field::value() const {
  if (value_ == nullptr) refuse("is missing");
  return *value_;
}

const Dict& Field::dict() const {
  static const Dict none;
  if (!*this) return none;
  if (!value_->is<Dict>()) refuse("is no dict");
  return value_->as<Dict>();
}

std::vector<Field> Field::items() const {
  const auto* sequence = sequence_in(value_);
  if (sequence == nullptr && *this) refuse("is no list");
  std::vector<Field> all;
  while (sequence != nullptr && all.size() < sequence->size()) all.push_back((*this)[all.size()]);
  return all;
}

std::int64_t Field::integer() const {
  const auto* number = argument_of(&value())->get_if<std::int64_t>();
  if (number == nullptr) refuse("is no integer");
  return *number;
}

Shape Field::shape() const {
  Shape sizes;
  for (const Field& size : Field(argument_of(&value()), place_).items())
    sizes.push_back(size.integer());
  if (!checked_nbytes(sizes, DType::complex128)) refuse("is not a valid shape");
  return sizes;
}

EntryPtr Field::tensor() const {
  if (!value().is<StoredTensor>()) refuse("is no tensor");
  return value_->as<StoredTensor>().entry();
}

Value read_dict(Store& files, const std::string& path) {
  const auto file = files.open(path);
  if (!is_torch_file(read_head(*file))) refuse_unknown_file(*file, "a torch.save file");
  Value root = open_torch_file(*file).root;
  if (!root.is<Dict>()) fail<FormatError>("{}: holds no dict", printable(path));
  return root;
}

void note_arguments(const Field& arguments, Catalog& catalog) {
  if (!arguments || !arguments.value().is<Object>()) return;
  const Value* state = arguments.value().as<Object>().parts.find("state");
  if (state == nullptr) return;
  for_each_child(*state, [&](const Value& key, const Value& value) {
    if (!value.is<bool>() && !value.is<std::int64_t>()) return;
    catalog.surroundings.numbers["args." + key_name(key)] =
        value.is<bool>() ? std::int64_t{value.as<bool>()} : value.as<std::int64_t>();
  });
}

}  // namespace frameworks

std::string latest_in(Store& files, const std::string& directory,
                      const std::vector<std::string>& names) {
  constexpr std::string_view kMegatron = "latest_checkpointed_iteration.txt";
  constexpr std::int64_t kLongest = 255;
  for (const std::string_view name : {std::string_view("latest"), kMegatron}) {
    const std::string path = path_inside(directory, name, directory);
    if (!std::ranges::binary_search(names, name) || files.kind(path) != PathKind::file) continue;
    const auto file = files.open(path);
    const std::string text = file->read_string(0, std::min(file->size(), kLongest));
    std::string tag(skip_text_lead(text));
    tag.erase(tag.find_last_not_of(" \t\r\n") + 1);
    if (name == kMegatron && tag != "release") tag = fmt::format("iter_{:0>7}", tag);
    if (std::ranges::binary_search(names, tag)) return path_inside(directory, tag, path);
    fail<FormatError>("{}: names {}, which is not beside it", printable(path), quote(tag));
  }
  return {};
}

}  // namespace shardwright
