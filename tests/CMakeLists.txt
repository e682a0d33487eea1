find_package(GTest 1.12 REQUIRED)
find_package(MPI REQUIRED COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${sources})
shardwright_compile_by_folder(test_support)
target_link_libraries(test_support PUBLIC shardwright_formats GTest::gmock)

# One program for each layer, linked against that layer and those below it only.
foreach(layer shard formats runtime)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*_test.cpp)
  if(sources)
    add_executable(${layer}_tests ${sources})
    shardwright_compile_by_folder(${layer}_tests)
    target_link_libraries(${layer}_tests PRIVATE shardwright_${layer} test_support GTest::gmock_main)
    # Optimising GoogleTest's macros takes longer than running the tests.
    target_compile_options(${layer}_tests PRIVATE -O0)
    add_test(NAME ${layer} COMMAND ${layer}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endif()
endforeach()

add_subdirectory(simulation)
target_link_libraries(runtime_tests PRIVATE simulation)

file(STRINGS ${PROJECT_SOURCE_DIR}/launch/local-mpi.env local_mpi_environment REGEX "^[A-Z]")

# test_install.py builds these as a project of their own. Listing them here lets the linters see them.
file(GLOB sources CONFIGURE_DEPENDS interop/outside/*.cpp)
add_library(outside_sources OBJECT EXCLUDE_FROM_ALL ${sources})
target_link_libraries(outside_sources PRIVATE shardwright::testing)

add_subdirectory(ranks)
add_subdirectory(tools)
add_subdirectory(bench)
add_subdirectory(gpu)
