cmake_minimum_required(VERSION 3.22)
project(shardwright VERSION 0.1.0 LANGUAGES C CXX)

option(SHARDWRIGHT_TESTS "Build the tests and benchmarks" OFF)
option(SHARDWRIGHT_PYTHON "Build the Python package; needs nanobind" OFF)
option(SHARDWRIGHT_WERROR "Treat warnings as errors" OFF)
option(SHARDWRIGHT_BY_FOLDER "Compile each folder as one unit; OFF suits editors and small edits" ON)
set(SHARDWRIGHT_SANITIZE "" CACHE STRING "Sanitizers for tests/sanitize, such as address,undefined")
option(SHARDWRIGHT_FUZZ "Instrument everything for tests/fuzz/run; needs Clang" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(GNUInstallDirs)
include(cmake/by_folder.cmake)
# Once installed, libraries outside the system's folders are still found where they were.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# GCC 12 warns wrongly inside std::string and std::variant under the two that are turned off.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict;-Wno-maybe-uninitialized>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${SHARDWRIGHT_WERROR}>>:-Werror>")

# GCC 13 and later take every reference that a temporary's method returns for a dangling one.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-reference>")
endif()

if(SHARDWRIGHT_FUZZ)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-O1;-gline-tables-only;-D_GLIBCXX_ASSERTIONS>"
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=address,undefined,fuzzer-no-link;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

if(SHARDWRIGHT_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-g1;-D_GLIBCXX_ASSERTIONS>"
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${SHARDWRIGHT_SANITIZE};-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=${SHARDWRIGHT_SANITIZE})
endif()

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
find_package(fmt 8.1 REQUIRED)
# Only the test kit is built against an MPI. The product finds one when it runs.
if(NOT TARGET GTest::gtest)
  find_package(GTest 1.12)
endif()
if(TARGET GTest::gtest)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI COMPONENTS CXX)
endif()

add_subdirectory(shard)
add_subdirectory(formats)
add_subdirectory(runtime)
add_subdirectory(launch)
if(TARGET GTest::gtest AND TARGET MPI::MPI_CXX)
  add_subdirectory(testing)
endif()
if(SHARDWRIGHT_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/install.cmake)

if(SHARDWRIGHT_TESTS)
  enable_testing()
  add_subdirectory(tests)
  target_link_libraries(runtime_tests PRIVATE shardwright_profile_parts shardwright_runtime)
endif()
if(SHARDWRIGHT_TESTS OR SHARDWRIGHT_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
