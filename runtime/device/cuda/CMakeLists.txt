if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for Ampere, Ada and Hopper; the driver compiles the PTX for any other GPU.
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
# Shared, so that a process has one runtime, and so that the emulation can stand in for it.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
endif()

add_library(shardwright_cuda MODULE cuda_driver.cpp copy_job.cpp copy_kernel.cu)
target_include_directories(shardwright_cuda
  PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/shard/include)
target_link_libraries(shardwright_cuda PRIVATE CUDA::cudart)
target_compile_options(shardwright_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--ftz=false>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${SHARDWRIGHT_WERROR}>>:--Werror=all-warnings>")
# With RUNPATH in place of RPATH, LD_LIBRARY_PATH comes first.
target_link_options(shardwright_cuda PRIVATE LINKER:--no-undefined,--enable-new-dtags)
set_target_properties(shardwright_cuda PROPERTIES
  INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)

include(GNUInstallDirs)
install(TARGETS shardwright_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
