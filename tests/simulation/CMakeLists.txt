# Objects, so that a program may take the library's functions from the shared or the static one.
add_library(simulation OBJECT regular_job.cpp simulated_ranks.cpp)
shardwright_compile_by_folder(simulation)
target_include_directories(simulation PUBLIC ${PROJECT_SOURCE_DIR}
  ${PROJECT_SOURCE_DIR}/shard/include ${PROJECT_SOURCE_DIR}/runtime/include)
target_link_libraries(simulation PUBLIC fmt::fmt Threads::Threads)
target_compile_features(simulation PUBLIC cxx_std_20)
target_compile_options(simulation PRIVATE -O1)
