#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <map>
#include <set>

#include "launch/command/commands.h"
#include "launch/command/text.h"
#include "runtime/jobs/open/open_together.h"
#include "runtime/jobs/open/step_parts.h"
#include "runtime/names/match/wrappers.h"
#include "runtime/names/policy/policy_rules.h"
#include "shard/any_tensor.h"
#include "shard/fail.h"
#include "shard/geometry.h"
#include "shard/tree.h"

namespace shardwright::command {
namespace {

struct TensorFacts {
  std::string name;
  EntryPtr entry;
  std::size_t shards = 0;
  std::vector<std::size_t> split_dims;
  std::string tied_to;

  std::int64_t bytes() const { return numel(entry->shape) * size_of(entry->dtype); }
};

struct Facts {
  std::vector<TensorFacts> tensors;
  std::int64_t bytes = 0;
  /// For each wrapper's path, such as "state_dict.module", the tensors below it.
  std::map<std::string, std::size_t> wrappers;
  std::set<std::string> foreign_classes;
};

void count_wrappers(const std::string& name, Facts& facts) {
  if (without_wrappers(name) == name) return;
  for (std::size_t begin = 0, end = 0; (end = name.find('.', begin)) != std::string::npos;
       begin = end + 1) {
    if (may_be_wrapper(name.substr(begin, end - begin))) ++facts.wrappers[name.substr(0, end)];
  }
}

Facts gather_facts(const Catalog& catalog) {
  Facts facts;
  std::unordered_map<const Entry*, std::string> first_names;
  for (auto& [name, entry] : stored_tensors(catalog.root)) {
    const std::vector<Box> boxes = entry->stored_boxes();
    TensorFacts tensor{name, entry, boxes.size()};
    for (std::size_t d = 0; !boxes.empty() && d < entry->shape.size(); ++d) {
      const std::int64_t size = entry->shape[d];
      const auto is_cut = [&](const Box& box) { return box.shape[d] != size; };
      if (std::any_of(boxes.begin(), boxes.end(), is_cut)) tensor.split_dims.push_back(d);
    }
    if (const auto first = first_names.emplace(entry.get(), name); first.second) {
      facts.bytes += tensor.bytes();
    } else {
      tensor.tied_to = first.first->second;
    }
    count_wrappers(name, facts);
    facts.tensors.push_back(std::move(tensor));
  }
  walk(catalog.root, [&](const std::string&, const Value& node) {
    const auto* object = node.get_if<Object>();
    if (object != nullptr && !object->name.empty()) {
      facts.foreign_classes.insert(join_name(object->module, object->name));
    }
    return true;
  });
  return facts;
}

std::string shortened(std::string text) {
  constexpr std::size_t kLongest = 80;
  if (text.size() <= kLongest) return text;
  std::size_t end = kLongest - 3;
  while (end > 0 && (text[end] & 0xc0) == 0x80) --end;  // Not inside a UTF-8 sequence.
  return text.substr(0, end) + "...";
}

bool is_listed_whole(const Value& node) {
  const auto* dict = node.get_if<Dict>();
  return dict != nullptr ? dict->empty() : !contains_tensor(node);
}

std::string notes_on(const TensorFacts& tensor) {
  if (const std::string defect = tensor.entry->defect(); !defect.empty())
    return "unreadable: " + defect;
  if (!tensor.tied_to.empty()) return "tied to " + printable(tensor.tied_to);
  if (tensor.shards < 2) return "";
  return fmt::format("{} shards along dim {}", tensor.shards,
                     fmt::join(tensor.split_dims, " and "));
}

void add_rows(const std::string& label, const Value& node, std::size_t depth,
              std::vector<TensorFacts>::const_iterator& tensor,
              std::vector<std::vector<std::string>>& rows) {
  const std::string indented = std::string(2 * depth, ' ') + printable(label);
  if (is_tensor(node)) {
    rows.push_back({indented, form_of(node), format_bytes(tensor->bytes()), notes_on(*tensor)});
    ++tensor;
  } else if (is_listed_whole(node)) {
    rows.push_back({indented, shortened(repr(node))});
  } else {
    const auto* dict = node.get_if<Dict>();
    const bool per_rank = dict != nullptr && dict->kind() == Dict::Kind::per_rank;
    rows.push_back({indented + (per_rank ? ": (per rank)" : ":")});
    for_each_child(node, [&](const Value& key, const Value& child) {
      add_rows(key_name(key), child, depth + 1, tensor, rows);
    });
  }
}

std::string inspect_text(const std::string& path, const Catalog& catalog, const Facts& facts) {
  std::string text =
      fmt::format("{}: {}, {}, {}\n", printable(path), catalog.format,
                  count_of(facts.tensors.size(), "tensor"), format_bytes(facts.bytes));
  if (!catalog.tool.empty()) text += fmt::format("a step of {}\n", catalog.tool);
  for (const auto& [wrapper, count] : facts.wrappers) {
    text += fmt::format("wrapper: {} ({})\n", printable(wrapper), count_of(count, "tensor"));
  }
  for (const std::string& type : facts.foreign_classes) {
    text += fmt::format("foreign class, never run: {}\n", printable(type));
  }
  for (const auto& [key, value] : catalog.metadata) {
    text += fmt::format("metadata: {} = {}\n", printable(key), shortened(quote(value)));
  }
  std::vector<std::vector<std::string>> rows;
  auto tensor = facts.tensors.cbegin();
  if (is_tensor(catalog.root) || is_listed_whole(catalog.root)) {
    add_rows(std::string(is_tensor(catalog.root) ? kBareTensorName : "value"), catalog.root, 0,
             tensor, rows);
  } else {
    for_each_child(catalog.root, [&](const Value& key, const Value& child) {
      add_rows(key_name(key), child, 0, tensor, rows);
    });
  }
  return text + "\n" + format_table(rows, "<<><");
}

Json value_as_json(const Value& value) {
  if (const auto* flag = value.get_if<bool>()) return *flag;
  if (const auto* integer = value.get_if<std::int64_t>()) return *integer;
  if (const auto* real = value.get_if<double>(); real != nullptr && std::isfinite(*real))
    return *real;
  if (const auto* text = value.get_if<std::string>()) return *text;
  if (value.is<None>()) return nullptr;
  return repr(value);
}

std::string inspect_json(const std::string& path, const Catalog& catalog, const Facts& facts) {
  Json tensors = Json::array();
  for (const TensorFacts& tensor : facts.tensors) {
    Json& item = tensors.emplace_back(Json{{"name", tensor.name},
                                           {"dtype", to_string(tensor.entry->dtype)},
                                           {"shape", tensor.entry->shape},
                                           {"bytes", tensor.bytes()},
                                           {"shards", tensor.shards},
                                           {"split_dims", tensor.split_dims}});
    if (!tensor.tied_to.empty()) item["tied_to"] = tensor.tied_to;
    if (!tensor.entry->defect().empty()) item["unreadable"] = tensor.entry->defect();
  }
  Json values = Json::array();
  walk(catalog.root, [&](const std::string& name, const Value& node) {
    if (!is_listed_whole(node)) return true;
    values.push_back({{"name", name}, {"type", node.type_name()}, {"value", value_as_json(node)}});
    return false;
  });
  return format_json({{"path", path},
                      {"format", catalog.format},
                      {"step_of", catalog.tool.empty() ? Json() : Json(catalog.tool)},
                      {"bytes", facts.bytes},
                      {"wrappers", facts.wrappers},
                      {"foreign_classes", facts.foreign_classes},
                      {"metadata", catalog.metadata},
                      {"tensors", std::move(tensors)},
                      {"values", std::move(values)}});
}

}  // namespace

Output inspect(const Arguments& arguments, const Policy& policy, const Group& group) {
  Output output;
  Job job(group.communicator(), {}, {.paths = {arguments.source}});
  Catalog catalog = open_together(job, arguments.source, scope_for(policy.rules()));
  group.communicator().together("applying the policy", [&] {
    if (group.rank() != 0) return;
    catalog = policy.rules().apply(std::move(catalog));
    output.text = (arguments.json ? inspect_json : inspect_text)(arguments.source, catalog,
                                                                 gather_facts(catalog));
  });
  return output;
}

}  // namespace shardwright::command
