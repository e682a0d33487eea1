#include "python/binding/reports.h"

namespace shardwright::python {
namespace {

using nb::literals::operator""_a;

nb::object report_class(const char* name) {
  return nb::module_::import_("shardwright._reports").attr(name);
}

// A list with an instance of the class `name` for each item. `fields(item)` gives its arguments.
template <class Item, class Fields>
nb::list rows(const char* name, const std::vector<Item>& items, const Fields& fields) {
  const nb::object row = report_class(name);
  nb::list list;
  for (const Item& item : items) list.append(row(*fields(item)));
  return list;
}

}  // namespace

nb::object to_python(const LoadReport& report) {
  const auto match = [](const auto& one) { return nb::make_tuple(one.name, one.saved_name); };
  const auto resize = [](const auto& one) {
    return nb::make_tuple(one.name, to_tuple(one.from), to_tuple(one.to));
  };
  const auto cast = [](const auto& one) {
    return nb::make_tuple(one.name, to_string(one.from), to_string(one.to), one.narrows);
  };
  const auto cost = [](const RankCost& one) {
    return nb::make_tuple(one.bytes_needed, one.bytes_read, one.bytes_unverified, one.reads,
                          one.files_opened, one.seconds, one.bytes_sent, one.bytes_received);
  };
  return report_class("LoadReport")(
      "format"_a = report.format, "tensors"_a = report.tensors,
      "through_wrappers"_a = rows("Match", report.through_wrappers, match),
      "through_rules"_a = rows("Match", report.through_rules, match),
      "resized"_a = rows("Resize", report.resized, resize),
      "cast"_a = rows("Cast", report.cast, cast), "kept"_a = report.kept,
      "missing"_a = report.missing, "unexpected"_a = report.unexpected, "unused"_a = report.unused,
      "warnings"_a = report.warnings, "ranks"_a = rows("RankCost", report.ranks, cost),
      "own"_a = report_class("RankCost")(*cost(report.own)),
      "total"_a = report_class("RankCost")(*cost(report.total)),
      "read"_a = report.read == ReadMode::shared ? "shared" : "direct",
      "transports"_a = report.transports, "dequantized"_a = report.dequantized,
      "merged"_a = report.merged,
      "origins"_a = report_class("ByteOrigins")(report.origins.own_host, report.origins.other_hosts,
                                                report.origins.run_folder));
}

nb::object to_python(const SaveReport& report) {
  return report_class("SaveReport")(
      "format"_a = report.format, "tensors"_a = report.tensors, "files"_a = report.files,
      "bytes_written"_a = report.bytes_written, "seconds"_a = report.seconds,
      "stall_seconds"_a = report.stall_seconds, "reused_plan"_a = report.reused_plan,
      "differing_buffers"_a = report.differing_buffers, "warnings"_a = report.warnings,
      "dequantized"_a = report.dequantized, "bytes_resumed"_a = report.bytes_resumed,
      "averaged"_a = report.averaged);
}

nb::list to_python(const std::vector<DescribedDifference>& differences) {
  return rows("Difference", differences,
              [](const auto& one) { return nb::make_tuple(one.name, one.sentence); });
}

}  // namespace shardwright::python
