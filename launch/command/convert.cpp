#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "launch/command/commands.h"
#include "launch/command/text.h"
#include "shard/fail.h"

namespace shardwright::command {

Output convert(const Arguments& arguments, const Policy& policy, const Group& group) {
  const ConvertOptions options{
      .output = SaveOptions{group, arguments.format, arguments.overwrite, !arguments.no_sync,
                            arguments.memory, arguments.threads, arguments.max_shard_size,
                            arguments.assets, arguments.whole_snapshot},
      .policy = policy,
      .shards = arguments.shards,
      .dtype = parse_dtype(arguments.dtype),
      .like = arguments.like,
      .verify = !arguments.no_verify,
      .read = arguments.read_mode()};
  if (!arguments.dtype.empty() && !options.dtype) {
    fail<UsageError>("--dtype: {} is no dtype; try bfloat16, float16 or float32",
                     quote(arguments.dtype));
  }
  const SaveReport report = shardwright::convert(arguments.source, arguments.destination, options);
  if (arguments.json) {
    return {format_json({{"path", arguments.destination},
                         {"format", report.format},
                         {"tensors", report.tensors},
                         {"files", report.files},
                         {"bytes_written", report.bytes_written},
                         {"bytes_read", report.bytes_read},
                         {"bytes_unverified", report.bytes_unverified},
                         {"cast", json_of(report.cast)},
                         {"seconds", report.seconds},
                         {"warnings", report.warnings}}),
            report.warnings};
  }
  return {fmt::format("Wrote {} ({}): {}, {} in {}, in {:.3f} s\nRead {}, of which {} unverified\n",
                      printable(arguments.destination), report.format,
                      count_of(report.tensors, "tensor"), format_bytes(report.bytes_written),
                      count_of(report.files, "file"), report.seconds,
                      format_bytes(report.bytes_read), format_bytes(report.bytes_unverified)) +
              format_casts(report.cast),
          report.warnings};
}

}  // namespace shardwright::command
