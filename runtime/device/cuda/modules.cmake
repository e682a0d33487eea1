# Adds the CUDA and NCCL modules, each where what it needs is found.
set(SHARDWRIGHT_CUDA AUTO CACHE STRING "Build the GPU modules: AUTO (where CUDA is found), ON or OFF")

if(SHARDWRIGHT_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 12.5 QUIET)
elseif(SHARDWRIGHT_CUDA)
  find_package(CUDAToolkit 12.5 REQUIRED)
endif()

if(SHARDWRIGHT_CUDA AND CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  add_subdirectory(device/cuda)
  find_path(NCCL_INCLUDE_DIR nccl.h
    HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
  # The nvidia-nccl package of PyTorch has only the numbered name.
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR
    HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib lib64)
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    add_subdirectory(group/nccl)
  endif()
elseif(SHARDWRIGHT_CUDA AND NOT SHARDWRIGHT_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "SHARDWRIGHT_CUDA is on, but the CUDA toolkit has no nvcc")
endif()

foreach(module cuda nccl)
  if(TARGET shardwright_${module})
    add_dependencies(shardwright shardwright_${module})
  else()
    message(STATUS "Building without the ${module} module")
    # One from an earlier configuration would still be loaded.
    file(REMOVE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libshardwright_${module}.so)
  endif()
endforeach()
