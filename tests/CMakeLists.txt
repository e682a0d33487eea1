find_package(GTest 1.12 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${sources})
target_link_libraries(test_support PUBLIC shardwright_formats GTest::gmock)

# One program for each layer, linked against that layer and those below it only.
foreach(layer shard formats runtime)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${layer}/*_test.cpp)
  if(sources)
    add_executable(${layer}_tests ${sources})
    target_link_libraries(${layer}_tests PRIVATE shardwright_${layer} test_support GTest::gmock_main)
    # Optimising GoogleTest's macros takes longer than running the tests.
    target_compile_options(${layer}_tests PRIVATE -O0)
    add_test(NAME ${layer} COMMAND ${layer}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endif()
endforeach()

file(STRINGS ${PROJECT_SOURCE_DIR}/launch/local-mpi.env local_mpi_environment REGEX "^[A-Z]")

add_subdirectory(ranks)
add_subdirectory(tools)
add_subdirectory(bench)
add_subdirectory(gpu)
