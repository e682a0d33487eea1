find_package(nlohmann_json REQUIRED)

add_executable(bench_rank bench_rank.cpp)
target_link_libraries(bench_rank
  PRIVATE shardwright::shardwright nlohmann_json::nlohmann_json PkgConfig::isal)
# What it times is in the libraries and the kernel.
target_compile_options(bench_rank PRIVATE -O0)
