#include "formats/file_writer.h"

#include "shard/fail.h"

namespace shardwright {

FileWriter::FileWriter(const WriteRequest& request, FileLayout layout,
                       std::vector<std::string> warnings)
    : request_(request),
      publication_(request, parent_directory(request.path), request.path),
      layout_(std::move(layout)),
      warnings_(std::move(warnings)) {
  layout_.path = publication_.temporary_path();
}

void FileWriter::prepare(FileSystem& files) {
  const PathKind kind = files.kind(request_.path);
  if (kind == PathKind::directory || kind == PathKind::other || request_.path.ends_with('/')) {
    fail<UsageError>("{}: this format is one file, and this is not the path of a regular file",
                     printable(request_.path));
  }
  if (kind == PathKind::file && !request_.overwrite) publication_.refuse_existing();
  publication_.begin(files);
}

}  // namespace shardwright
