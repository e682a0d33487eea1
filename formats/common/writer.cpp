#include "formats/common/writer.h"

#include "shard/fail.h"

namespace shardwright {

std::vector<NamedEntry> distinctly_named_tensors(const WriteRequest& request,
                                                 std::string_view format) {
  std::vector<NamedEntry> tensors = stored_tensors(request.catalog.root);
  std::unordered_set<std::string_view> names;
  for (const NamedEntry& tensor : tensors) {
    if (!names.insert(tensor.name).second) {
      fail<FormatError>("{}: two tensors have the name {}, and {} would lose one",
                        printable(request.path), quote(tensor.name), format);
    }
  }
  return tensors;
}

}  // namespace shardwright
