# A user's project, which test_install.py builds against an installed Shardwright.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES CXX)

find_package(shardwright 0.1 REQUIRED COMPONENTS testing)
enable_testing()

shardwright_add_mpi_test(resume_test RANKS 2 3 ENVIRONMENT SAVED_STEP=1200 TIMEOUT 100)

add_executable(faults faults_test.cpp)
target_link_libraries(faults GTest::gtest)
shardwright_add_mpi_test(faults RANKS 3 ARGS --gtest_filter=Hangs.OneRankSleeps DEADLINE 1)

add_executable(own_mpi own_mpi.cpp)
target_link_libraries(own_mpi PRIVATE shardwright::shardwright MPI::MPI_CXX)
