#pragma once

#include <shardwright/value.h>

namespace shardwright {

/// Python stores a NumPy array as a tensor, a namedtuple as a tuple, and so on. It notes what each
/// was in an attribute of a dict above it, whose key is the tuple (kKindMark, kind, keys...). The
/// keys lead to the value, and skip the rank of a PerRank value. Only Python interprets the kind.
inline constexpr const char* kKindMark = "shardwright.kind";

inline bool is_kind_mark(const DictItem& attribute) {
  const auto* key = attribute.key.get_if<Tuple>();
  return key != nullptr && key->size() > 2 && (*key)[0] == Value(kKindMark) &&
         (*key)[1].is<Tuple>();
}

}  // namespace shardwright
