# The module links no part of CUDA, and so is always built. Only its kernel needs a toolkit.
set(SHARDWRIGHT_CUDA AUTO CACHE STRING "Compile the GPU kernel: AUTO (where nvcc is found), ON or OFF")

add_library(shardwright_cuda MODULE cuda_driver.cpp copy_job.cpp kernel_image.cpp)
target_include_directories(shardwright_cuda
  PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/shard/include)
target_link_libraries(shardwright_cuda PRIVATE ${CMAKE_DL_LIBS})
target_link_options(shardwright_cuda PRIVATE LINKER:--no-undefined)

if(SHARDWRIGHT_CUDA)
  find_program(SHARDWRIGHT_NVCC nvcc
    HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  # Machine code for Ampere, Ada and Hopper; the driver compiles the PTX for any other GPU.
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
  if(DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
  endif()
endif()
set(nvcc ${SHARDWRIGHT_NVCC} --fatbin -std=c++20 -ccbin ${CMAKE_CXX_COMPILER}
  --expt-relaxed-constexpr --ftz=false -Wno-deprecated-gpu-targets)
foreach(architecture IN LISTS CMAKE_CUDA_ARCHITECTURES)
  string(REGEX MATCH "^[0-9]+[af]?" number ${architecture})
  if(NOT number)
    list(APPEND nvcc -arch=${architecture})  # all, all-major or native
    continue()
  endif()
  if(NOT architecture MATCHES "-virtual$")
    list(APPEND nvcc -gencode arch=compute_${number},code=sm_${number})
  endif()
  if(NOT architecture MATCHES "-real$")
    list(APPEND nvcc -gencode arch=compute_${number},code=compute_${number})
  endif()
endforeach()

# A cluster's nvcc may be too old for C++20, or for the compiler. That must not fail the build.
set(why_not "no nvcc was found")
if(NOT SHARDWRIGHT_CUDA)
  set(why_not "SHARDWRIGHT_CUDA is off")
elseif(SHARDWRIGHT_NVCC AND "${nvcc}" STREQUAL "${SHARDWRIGHT_WORKING_NVCC}")
  set(why_not "")
elseif(SHARDWRIGHT_NVCC)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/probe.cu
    "#include <bit>\n#include <string>\n__global__ void probe(const __grid_constant__ int) {}\n")
  execute_process(COMMAND ${nvcc} probe.cu WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
    RESULT_VARIABLE status ERROR_VARIABLE complaint OUTPUT_QUIET)
  if(status EQUAL 0)
    set(why_not "")
    set(SHARDWRIGHT_WORKING_NVCC "${nvcc}" CACHE INTERNAL "")
  else()
    set(why_not "${SHARDWRIGHT_NVCC} cannot compile it: ${complaint}")
  endif()
endif()

if(NOT why_not)
  set(image ${CMAKE_CURRENT_BINARY_DIR}/copy_kernel.fatbin)
  add_custom_command(OUTPUT ${image} DEPENDS copy_kernel.cu DEPFILE ${image}.d
    COMMAND ${nvcc} $<$<BOOL:${SHARDWRIGHT_WERROR}>:--Werror=all-warnings>
      -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/shard/include
      -MD -MF ${image}.d -o ${image} ${CMAKE_CURRENT_SOURCE_DIR}/copy_kernel.cu
    COMMAND_EXPAND_LISTS VERBATIM)
  set_source_files_properties(kernel_image.cpp PROPERTIES OBJECT_DEPENDS ${image}
    COMPILE_DEFINITIONS SHARDWRIGHT_KERNEL_IMAGE="${image}")
elseif(SHARDWRIGHT_CUDA AND NOT SHARDWRIGHT_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "SHARDWRIGHT_CUDA is on, but ${why_not}")
else()
  message(STATUS "The host will do the GPU kernel's work, since ${why_not}")
endif()
