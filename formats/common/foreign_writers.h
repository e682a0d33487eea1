#pragma once

#include "formats/common/writer.h"

namespace shardwright {

std::unique_ptr<Writer> make_torch_writer(const WriteRequest& request);
std::unique_ptr<Writer> make_torch_legacy_writer(const WriteRequest& request);
std::unique_ptr<Writer> make_torch_sharded_writer(const WriteRequest& request);
std::unique_ptr<Writer> make_dcp_writer(const WriteRequest& request);
std::unique_ptr<Writer> make_hf_writer(const WriteRequest& request);
std::unique_ptr<Writer> make_plain_hdf5_writer(const WriteRequest& request);

}  // namespace shardwright
