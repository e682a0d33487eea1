#pragma once

#include <cstdint>
#include <string_view>

// Signatures and sizes from PKWARE's APPNOTE, section 4.3.
namespace shardwright::zip_fields {

inline constexpr std::string_view kLocalHeader = "PK\3\4";
inline constexpr std::string_view kDescriptor = "PK\7\10";
inline constexpr std::string_view kCentralHeader = "PK\1\2";
inline constexpr std::string_view kEnd = "PK\5\6";
inline constexpr std::string_view kEnd64 = "PK\6\6";
inline constexpr std::string_view kLocator = "PK\6\7";
inline constexpr std::int64_t kLocalHeaderSize = 30;

}  // namespace shardwright::zip_fields
