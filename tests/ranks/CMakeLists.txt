# The library's inner functions come from the shared library too, so that there is one copy of them.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
shardwright_add_mpi_test(rank_tests RANKS 2 3 4
  SOURCES ${sources} ../support/scratch.cpp
  LIBRARIES GTest::gmock fmt::fmt
  ENVIRONMENT ${local_mpi_environment}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
target_include_directories(rank_tests PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(rank_tests PRIVATE -O0)
