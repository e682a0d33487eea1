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

# The other tests call CUDA and NCCL as a user's program does. Without those, there are MPI's and
# TCP's turns at the transport suite and no more.
find_package(CUDAToolkit 12 QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h
  HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
# The nvidia-nccl package of PyTorch has only the numbered name.
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR
  HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib lib64)
if(NOT (CUDAToolkit_FOUND AND NCCL_INCLUDE_DIR AND NCCL_LIBRARY))
  return()
endif()
add_subdirectory(emulation)

# Against the real libraries, so that the same program runs on real GPUs.
target_sources(gpu_tests PRIVATE device_test.cpp driver_test.cpp nccl_test.cpp)
target_include_directories(gpu_tests SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(gpu_tests PRIVATE rank_suites CUDA::cudart ${NCCL_LIBRARY})
target_link_options(gpu_tests PRIVATE LINKER:--enable-new-dtags)
add_dependencies(gpu_tests emulated_nccl emulated_cudart)
add_gpu_suite(1 OneGpu*)

add_executable(emulation_tests emulation_test.cpp api_test.cpp)
target_link_libraries(emulation_tests PRIVATE emulated_nccl emulated_cudart GTest::gtest_main)
target_compile_options(emulation_tests PRIVATE -O0)
target_compile_definitions(emulation_tests
  PRIVATE REAL_DRIVER="${CUDA_cuda_driver_LIBRARY}" REAL_NCCL="${NCCL_LIBRARY}")
add_test(NAME emulation COMMAND emulation_tests)
set_tests_properties(emulation PROPERTIES LABELS emulation
  ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/lib/emulation)

find_package(nlohmann_json REQUIRED)
add_executable(gpu_bench gpu_bench.cpp)
target_include_directories(gpu_bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(gpu_bench
  PRIVATE shardwright::shardwright nlohmann_json::nlohmann_json PkgConfig::isal)
# What it times is in the libraries.
target_compile_options(gpu_bench PRIVATE -O0)

find_package(Python3 REQUIRED)
add_test(NAME gpu_programs COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_programs.py)
set_tests_properties(gpu_programs PROPERTIES LABELS emulation ENVIRONMENT
  "SHARDWRIGHT_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/interop:${PROJECT_SOURCE_DIR}/tests/bench")
