#include "formats/hdf5/hdf5_file.h"

#include <algorithm>

#include "formats/hdf5/library.h"
#include "formats/hdf5/raw_fields.h"

namespace shardwright {

void start_hdf5() { const hdf5::Session session("", hdf5::Session::Purpose::write); }

bool is_hdf5_file(const File& file) {
  for (std::int64_t at = 0; at + std::ssize(hdf5::kSignature) <= file.size();
       at = std::max<std::int64_t>(512, 2 * at)) {
    if (file.read_string(at, hdf5::kSignature.size()) == hdf5::kSignature) return true;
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

std::optional<std::string> Hdf5Location::read(const File& file) const {
  return range ? std::optional(file.read_string(range->offset, range->size)) : std::nullopt;
}

Recognized recognize_hdf5(const File& file, std::string_view head) {
  return head.starts_with(hdf5::kSignature) || is_hdf5_file(file) ? Recognized::yes
                                                                  : Recognized::no;
}

std::vector<Format> hdf5_formats() {
  return {Format{.name = "h5",
                 .extensions = {{".h5", HoldsState::usually}, {".hdf5", HoldsState::usually}},
                 .recognize = recognize_hdf5,
                 .open_file = [](const OpenContext&,
                                 const File& file) { return std::optional(open_plain_hdf5(file)); },
                 .make_writer = make_plain_hdf5_writer}};
}

std::string hdf5_version() {
  return fmt::format("{}.{}.{}", H5_VERS_MAJOR, H5_VERS_MINOR, H5_VERS_RELEASE);
}

}  // namespace shardwright
