#pragma once

#include <string>

// Linux's SMB client keeps a file's handle for a second or more after its close, and gives it to
// the next open of that path. Samba does not take it back when another host renames a new file over
// the old one. So a host that keeps reading a path would get the old bytes for ever.
namespace shardwright {

/// Has the client give up the handle of this open file as soon as it is closed.
void forbid_deferred_close(int descriptor);

/// Whether this host still has a handle of a file that another host has since replaced at `path`.
/// An open then either gets that handle, or fails with EINVAL.
bool holds_replaced_file(const std::string& path);

}  // namespace shardwright
