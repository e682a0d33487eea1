#include "formats/hdf5/hdf5_file.h"

#include <algorithm>

#include "formats/hdf5/library.h"

namespace shardwright {

void start_hdf5() { const hdf5::Session session("", hdf5::Session::Purpose::write); }

bool is_hdf5_file(const File& file) {
  constexpr std::string_view kSignature = "\x89HDF\r\n\x1a\n";
  for (std::int64_t at = 0; at + std::ssize(kSignature) <= file.size();
       at = std::max<std::int64_t>(512, 2 * at)) {
    if (file.read_string(at, kSignature.size()) == kSignature) return true;
  }
  return false;
}

Hdf5Location locate_in_hdf5(const File& file, const std::string& group,
                            const std::string& dataset) {
  const hdf5::OpenFile opened(file);
  const hdf5::Session& session = opened.session;
  const auto exists = [&](const std::string& name) {
    return session.check(H5Lexists(opened.file, name.c_str(), opened.link_access)) > 0;
  };
  if (!exists(group)) return {};
  const std::string name = group + "/" + dataset;
  if (!exists(name)) return {.has_group = true};
  const hdf5::Id found = session.own(H5Dopen2(opened.file, name.c_str(), opened.link_access));
  const std::int64_t offset = session.check_size(H5Dget_offset(found));
  const std::int64_t size = session.check_size(H5Dget_storage_size(found));
  return {true, Hdf5Location::Range{offset, size}};
}

Hdf5Lookup look_up_in_hdf5(const File& file, const std::string& group, const std::string& dataset) {
  const auto [has_group, range] = locate_in_hdf5(file, group, dataset);
  if (!range) return {.has_group = has_group};
  return {true, file.read_string(range->offset, range->size)};
}

}  // namespace shardwright
