file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(shardwright_testing STATIC ${sources})
shardwright_compile_by_folder(shardwright_testing)
add_library(shardwright::testing ALIAS shardwright_testing)
target_include_directories(shardwright_testing
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(shardwright_testing
  PUBLIC shardwright::shardwright GTest::gtest MPI::MPI_CXX
  PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

include(add_mpi_test.cmake)
