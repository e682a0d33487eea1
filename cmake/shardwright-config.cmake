# Gives shardwright::shardwright, which needs no other package; and, where GoogleTest and MPI are
# found, the component `testing`: shardwright::testing and shardwright_add_mpi_test().
include(${CMAKE_CURRENT_LIST_DIR}/library.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/add_mpi_test.cmake)

set(shardwright_testing_FOUND FALSE)
if(EXISTS ${CMAKE_CURRENT_LIST_DIR}/testing.cmake)
  if(NOT TARGET GTest::gtest)
    find_package(GTest 1.12 QUIET)
  endif()
  find_package(MPI QUIET COMPONENTS CXX)
  find_package(Threads QUIET)
  if(TARGET GTest::gtest AND TARGET MPI::MPI_CXX AND TARGET Threads::Threads)
    include(${CMAKE_CURRENT_LIST_DIR}/testing.cmake)
    set(shardwright_testing_FOUND TRUE)
  endif()
endif()

foreach(_shardwright_component IN LISTS shardwright_FIND_COMPONENTS)
  if(shardwright_FIND_REQUIRED_${_shardwright_component}
      AND NOT shardwright_${_shardwright_component}_FOUND)
    set(shardwright_FOUND FALSE)
    set(shardwright_NOT_FOUND_MESSAGE "There is no component ${_shardwright_component}. The only \
one is `testing`, which needs MPI and GoogleTest 1.12, both here and when Shardwright is built.")
  endif()
endforeach()
