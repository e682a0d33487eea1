# Everything but the choice of device, so that other programs can run the same suites on a GPU. The
# library's inner functions come from the shared library too, so that there is one copy of them.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/on_host.cpp$")
add_library(rank_suites OBJECT ${sources} ../support/scratch.cpp ../support/watched_files.cpp)
shardwright_compile_by_folder(rank_suites)
target_include_directories(rank_suites PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(rank_suites PUBLIC shardwright::testing GTest::gmock fmt::fmt)
target_compile_options(rank_suites PRIVATE -O0)
# It visits every element of every tensor.
set_source_files_properties(states.cpp PROPERTIES COMPILE_OPTIONS -O2)

shardwright_add_mpi_test(rank_tests RANKS 2 3 4
  SOURCES on_host.cpp
  LIBRARIES rank_suites
  ENVIRONMENT ${local_mpi_environment}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
