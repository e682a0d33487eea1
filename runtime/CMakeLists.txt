find_package(yaml-cpp REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(re2 REQUIRED IMPORTED_TARGET GLOBAL re2)

# All but the modules, which are loaded on first use.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/runtime/(group/nccl|device/cuda|profile(/[^/]+)?)/[^/]*$")
add_library(shardwright_runtime STATIC ${sources})
shardwright_compile_by_folder(shardwright_runtime)
target_include_directories(shardwright_runtime PUBLIC include)
target_link_libraries(shardwright_runtime
  PUBLIC shardwright_formats
  PRIVATE yaml-cpp nlohmann_json::nlohmann_json PkgConfig::re2 Threads::Threads ${CMAKE_DL_LIBS})
# So that the loops vectorise; no code reads the floating-point status flags.
set_source_files_properties(device/host/cast.cpp device/host/kernels.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

set_source_files_properties(jobs/write/plan_digest.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDWRIGHT_VERSION="${PROJECT_VERSION}")

include(jobs/open/shipped_policies.cmake)

# What programs link: the three layers as one shared library, beside which its modules lie.
add_library(shardwright SHARED $<TARGET_OBJECTS:shardwright_shard>
  $<TARGET_OBJECTS:shardwright_formats> $<TARGET_OBJECTS:shardwright_runtime>)
add_library(shardwright::shardwright ALIAS shardwright)
target_link_libraries(shardwright PRIVATE shardwright_runtime)
target_link_options(shardwright PRIVATE LINKER:-Bsymbolic-functions
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/private_symbols.map)
target_include_directories(shardwright INTERFACE
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/shard/include>")
target_compile_features(shardwright INTERFACE cxx_std_20)

# Whoever builds a program on the library needs the modules that link it built too. The library
# cannot depend on those, so its users do, through this target. Such a module links the library by
# its file, so as not to be such a user itself.
add_library(shardwright_with_modules INTERFACE)
add_dependencies(shardwright_with_modules shardwright_profile shardwright_remote)
target_link_libraries(shardwright INTERFACE $<BUILD_INTERFACE:shardwright_with_modules>)

add_subdirectory(../formats/store/remote remote)
add_subdirectory(profile)
add_subdirectory(device/cuda)
add_subdirectory(group/nccl)
add_dependencies(shardwright shardwright_cuda shardwright_nccl)
