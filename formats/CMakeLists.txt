find_package(HDF5 1.10 REQUIRED COMPONENTS C)
find_package(simdjson REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(shardwright_formats STATIC ${sources})
# resolv is the part of the C library that has base64.
target_link_libraries(shardwright_formats
  PUBLIC shardwright_shard
  PRIVATE HDF5::HDF5 simdjson::simdjson resolv)
