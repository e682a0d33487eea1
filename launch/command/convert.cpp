#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "launch/command/commands.h"
#include "launch/command/text.h"
#include "shard/fail.h"

namespace shardwright::command {
namespace {

Output describe_written(const Arguments& arguments, const SaveReport& report) {
  if (arguments.json) {
    return {format_json({{"path", arguments.destination},
                         {"format", report.format},
                         {"tensors", report.tensors},
                         {"files", report.files},
                         {"bytes_written", report.bytes_written},
                         {"bytes_resumed", report.bytes_resumed},
                         {"bytes_read", report.bytes_read},
                         {"bytes_unverified", report.bytes_unverified},
                         {"cast", json_of(report.cast)},
                         {"dequantized", report.dequantized},
                         {"merged", report.merged},
                         {"averaged", report.averaged},
                         {"seconds", report.seconds},
                         {"warnings", report.warnings}}),
            report.warnings};
  }
  std::string text = fmt::format(
      "Wrote {} ({}): {}, {} in {}, in {:.3f} s\nRead {}, of which {} unverified\n",
      printable(arguments.destination), report.format, count_of(report.tensors, "tensor"),
      format_bytes(report.bytes_written), count_of(report.files, "file"), report.seconds,
      format_bytes(report.bytes_read), format_bytes(report.bytes_unverified));
  if (report.bytes_resumed > 0)
    text += fmt::format("Kept {} from an interrupted run\n", format_bytes(report.bytes_resumed));
  if (!report.averaged.empty()) text += fmt::format("Averaged ({}):\n", report.averaged.size());
  for (const std::string& path : report.averaged) text += fmt::format("  {}\n", printable(path));
  return {text + format_names("Dequantised", report.dequantized) +
              format_names("Merged", report.merged) + format_casts(report.cast),
          report.warnings};
}

}  // namespace

ConvertOptions conversion_options(const Arguments& arguments, const Policy& policy,
                                  const Group& group) {
  ConvertOptions options{
      .output = SaveOptions{group, arguments.format, arguments.overwrite, !arguments.no_sync,
                            arguments.memory, arguments.threads, arguments.max_shard_size,
                            arguments.assets, arguments.whole_snapshot},
      .policy = policy,
      .shards = arguments.shards,
      .dtype = parse_dtype(arguments.dtype),
      .like = arguments.like,
      .verify = !arguments.no_verify,
      .read = arguments.read_mode(),
      .adapter = arguments.adapter};
  if (!arguments.dtype.empty() && !options.dtype) {
    fail<UsageError>("--dtype: {} is no dtype; try bfloat16, float16 or float32",
                     quote(arguments.dtype));
  }
  return options;
}

Output convert(const Arguments& arguments, const Policy& policy, const Group& group) {
  return describe_written(arguments,
                          shardwright::convert(arguments.source, arguments.destination,
                                               conversion_options(arguments, policy, group)));
}

Output average(const Arguments& arguments, const Policy& policy, const Group& group) {
  const AverageOptions options{conversion_options(arguments, policy, group), arguments.weights,
                               arguments.last};
  return describe_written(arguments,
                          shardwright::average(arguments.sources, arguments.destination, options));
}

}  // namespace shardwright::command
