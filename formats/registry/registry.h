#pragma once

#include "formats/common/format.h"

// The only list of formats, and the calls that choose from it. Code outside formats/ starts here,
// or at open/open.h, and includes no format's own headers. The subfolders have the jobs that need
// to know every format: open/ opens a path, and folders/ judges what else lies in a folder.
namespace shardwright {

const Formats& all_formats();
/// The native format, which a write uses unless something asks for another.
const Format& default_format();

/// The format called `name` or, if that is empty, the one that the path's extension implies. Throws
/// UsageError, naming `path`, if no format of that name can be written.
const Format& format_to_write(std::string_view name, const std::string& path);
/// The writer of format_to_write(). `request` must outlive it.
std::unique_ptr<Writer> make_writer(std::string_view name, const WriteRequest& request);
/// For messages and help: "a, b or c" of the formats that can be written, the default first. With
/// a `trait`, such as &Format::is_sharded, only of those that have it.
std::string writable_formats(bool Format::*trait = nullptr);

/// For a write that names no format. Throws a UsageError if it would make a native directory under
/// a name, such as "model.gguf", that promises a file of another format.
void refuse_misleading_name(Store& files, const std::string& path);
/// Judges by the name's extension, whether its format is one of ours or not.
HoldsState holds_state_by_name(std::string_view name);

/// The frame that another rank encoded.
std::shared_ptr<const Frame> decode_frame(BinaryReader& in);

/// Starts the libraries that formats use. An exit handler that is registered afterwards runs
/// before theirs, and so may still write checkpoints.
void start_format_libraries();
/// For bug reports, such as "HDF5 1.10.8".
std::string format_library_versions();

}  // namespace shardwright
