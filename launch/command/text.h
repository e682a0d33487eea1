#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include <shardwright/report.h>

#include "shard/show.h"

namespace shardwright::command {

using Json = nlohmann::ordered_json;

/// "1 tensor", "2 tensors"
std::string count_of(std::size_t count, std::string_view noun);
/// Lines of aligned columns. `alignment` has a '<' or a '>' for each column.
std::string format_table(const std::vector<std::vector<std::string>>& rows,
                         std::string_view alignment);
/// A heading with the number of names, and a few lines that stand for them; nothing if none.
std::string format_names(std::string_view heading, const std::vector<std::string>& names);
std::string format_casts(const std::vector<LoadReport::Cast>& casts);
Json json_of(const std::vector<LoadReport::Cast>& casts);
/// ASCII only, so that no name can put control characters on a terminal.
std::string format_json(const Json& json);

}  // namespace shardwright::command
