function(add_gpu_suite ranks filter)
  shardwright_add_mpi_test(gpu_tests RANKS ${ranks} ARGS --gtest_filter=${filter} LABELS emulation
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    ENVIRONMENT ${local_mpi_environment} LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/lib/emulation)
endfunction()

add_executable(gpu_tests support.cpp transport_suite.cpp)
target_include_directories(gpu_tests PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(gpu_tests PRIVATE GTest::gmock fmt::fmt ${CMAKE_DL_LIBS})
target_compile_options(gpu_tests PRIVATE -O0)
# Three ranks run all but what is slow; tests/gpu/run has everything on two.
add_gpu_suite(2 *TransportSuite*:*LargeMessages*:Nccl.*:ThroughNccl.*)
add_gpu_suite(3 -OneGpu*:*LargeMessages*:*CannotBeAborted*:Timeout.*)

# Without NCCL, that is MPI's and TCP's turns at the transport suite and no more.
if(NOT TARGET shardwright_nccl)
  return()
endif()
find_package(CUDAToolkit REQUIRED)
add_subdirectory(emulation)

# Against the real libraries, so that the same program runs on real GPUs.
target_sources(gpu_tests PRIVATE device_test.cpp driver_test.cpp nccl_test.cpp)
target_include_directories(gpu_tests SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(gpu_tests PRIVATE rank_suites CUDA::cudart ${NCCL_LIBRARY})
target_link_options(gpu_tests PRIVATE LINKER:--enable-new-dtags)
add_dependencies(gpu_tests emulated_nccl)
add_gpu_suite(1 OneGpu*)

add_executable(emulation_tests emulation_test.cpp)
target_link_libraries(emulation_tests PRIVATE emulated_nccl emulated_cudart GTest::gtest_main)
target_compile_options(emulation_tests PRIVATE -O0)
add_test(NAME emulation COMMAND emulation_tests)
set_tests_properties(emulation PROPERTIES LABELS emulation
  ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/lib/emulation)

find_package(nlohmann_json REQUIRED)
add_executable(gpu_bench gpu_bench.cpp)
target_include_directories(gpu_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(gpu_bench
  PRIVATE shardwright::shardwright CUDA::cudart nlohmann_json::nlohmann_json PkgConfig::isal)
target_link_options(gpu_bench PRIVATE LINKER:--enable-new-dtags)
# What it times is in the libraries.
target_compile_options(gpu_bench PRIVATE -O0)

find_package(Python3 REQUIRED)
add_test(NAME gpu_programs COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_programs.py)
set_tests_properties(gpu_programs PROPERTIES LABELS emulation ENVIRONMENT
  "SHARDWRIGHT_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/interop:${PROJECT_SOURCE_DIR}/tests/bench")
