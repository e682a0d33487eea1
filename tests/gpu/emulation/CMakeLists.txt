# Stand-ins under the real libraries' names, for LD_LIBRARY_PATH to find first.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/emulation)

add_library(emulated_driver SHARED driver.cpp machine.cpp)
set_target_properties(emulated_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_include_directories(emulated_driver
  PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/shard/include)
target_include_directories(emulated_driver SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})

add_library(emulated_cudart SHARED cudart.cpp)
set_target_properties(emulated_cudart
  PROPERTIES OUTPUT_NAME cudart SOVERSION ${CUDAToolkit_VERSION_MAJOR})
target_link_libraries(emulated_cudart PUBLIC emulated_driver)
# The real one's symbols have its file name as their version.
target_link_options(emulated_cudart PRIVATE LINKER:--default-symver)

add_library(emulated_nccl SHARED nccl.cpp traffic.cpp fabric.cpp)
set_target_properties(emulated_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
target_link_libraries(emulated_nccl PRIVATE emulated_driver)
