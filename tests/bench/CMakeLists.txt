find_package(nlohmann_json REQUIRED)

add_executable(bench_rank bench_rank.cpp bare_loops.cpp simulate_plan.cpp)
shardwright_compile_by_folder(bench_rank)
target_include_directories(bench_rank PRIVATE ${PROJECT_SOURCE_DIR})
# What it times is in the libraries and the kernel, but for one loop.
target_compile_options(bench_rank PRIVATE -O0)
add_library(bench_stream_copy OBJECT stream_copy.cpp)
target_include_directories(bench_stream_copy PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(bench_rank PRIVATE shardwright::shardwright bench_stream_copy fmt::fmt
  nlohmann_json::nlohmann_json)

add_executable(simulate_ranks simulate_ranks.cpp)
target_link_libraries(simulate_ranks PRIVATE shardwright::shardwright simulation)
target_compile_options(simulate_ranks PRIVATE -O0)
