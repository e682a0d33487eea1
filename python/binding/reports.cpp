#include "python/binding/reports.h"

#include "shard/fail.h"
#include "shard/geometry.h"

namespace shardwright::python {
namespace {

template <class Item, class Convert>
nb::list list_of(const std::vector<Item>& items, const Convert& convert) {
  nb::list list;
  for (const Item& item : items) list.append(convert(item));
  return list;
}

}  // namespace

nb::dict fields_of(const LoadReport& report) {
  const auto names = [](const LoadReport::Match& match) {
    return nb::make_tuple(to_text(match.name), to_text(match.saved_name));
  };
  nb::dict fields;
  fields["format"] = report.format;
  fields["tensors"] = report.tensors;
  fields["through_wrappers"] = list_of(report.through_wrappers, names);
  fields["through_rules"] = list_of(report.through_rules, names);
  fields["resized"] = list_of(report.resized, [](const LoadReport::Resize& resize) {
    return nb::make_tuple(to_text(resize.name), to_tuple(resize.from), to_tuple(resize.to));
  });
  fields["cast"] = list_of(report.cast, [](const LoadReport::Cast& cast) {
    return nb::make_tuple(to_text(cast.name), to_string(cast.from), to_string(cast.to),
                          cast.narrows);
  });
  fields["kept"] = to_texts(report.kept);
  fields["missing"] = to_texts(report.missing);
  fields["unexpected"] = to_texts(report.unexpected);
  fields["unused"] = to_texts(report.unused);
  fields["warnings"] = to_texts(report.warnings);
  fields["ranks"] = list_of(report.ranks, [](const RankCost& cost) {
    return nb::make_tuple(cost.bytes_needed, cost.bytes_read, cost.bytes_unverified, cost.reads,
                          cost.files_opened, cost.seconds, cost.bytes_sent, cost.bytes_received);
  });
  fields["read"] = report.read == ReadMode::shared ? "shared" : "direct";
  fields["transports"] = to_texts(report.transports);
  return fields;
}

nb::dict fields_of(const SaveReport& report) {
  nb::dict fields;
  fields["format"] = report.format;
  fields["tensors"] = report.tensors;
  fields["files"] = report.files;
  fields["bytes_written"] = report.bytes_written;
  fields["seconds"] = report.seconds;
  fields["stall_seconds"] = report.stall_seconds;
  fields["reused_plan"] = report.reused_plan;
  fields["differing_buffers"] = to_texts(report.differing_buffers);
  fields["warnings"] = to_texts(report.warnings);
  return fields;
}

nb::tuple fields_of(const Difference& difference) {
  using Kind = Difference::Kind;
  std::string text =
      fmt::format("{} in the first, {} in the second", difference.first, difference.second);
  if (difference.kind == Kind::only_in_first) text = "only in the first";
  if (difference.kind == Kind::only_in_second) text = "only in the second";
  if (difference.kind == Kind::elements) {
    text = fmt::format("elements that differ: {}; most by {:g} at {}: {}", difference.count,
                       difference.largest, to_string(difference.position), text);
  }
  return nb::make_tuple(to_text(difference.name), to_text(quote(difference.name) + ": " + text));
}

}  // namespace shardwright::python
