find_package(nlohmann_json REQUIRED)

add_executable(load_slices load_slices.cpp)
target_include_directories(load_slices PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(load_slices PRIVATE shardwright::shardwright nlohmann_json::nlohmann_json)
target_compile_options(load_slices PRIVATE -O0)

add_executable(write_torch write_torch.cpp)
target_link_libraries(write_torch PRIVATE shardwright::shardwright)
target_compile_options(write_torch PRIVATE -O0)

add_executable(save_behind save_behind.cpp)
target_link_libraries(save_behind PRIVATE shardwright::shardwright MPI::MPI_CXX)
target_compile_options(save_behind PRIVATE -O0)

# Optimised, so that its lines must be found through inlined calls.
add_executable(planted_memory planted_memory.cpp)
target_link_libraries(planted_memory PRIVATE shardwright::shardwright Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(planted_memory PRIVATE -O1 -g)

add_executable(many_ranks many_ranks.cpp)
target_include_directories(many_ranks PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(many_ranks PRIVATE shardwright::shardwright nlohmann_json::nlohmann_json)
target_compile_options(many_ranks PRIVATE -O0)

# Fortified headers would define some of the functions that it replaces.
add_library(file_system_shim MODULE shim/calls.cpp)
target_link_libraries(file_system_shim PRIVATE ${CMAKE_DL_LIBS})
target_compile_options(file_system_shim PRIVATE -O1 -U_FORTIFY_SOURCE)

add_library(dying_rename MODULE dying_rename.cpp)
target_link_libraries(dying_rename PRIVATE ${CMAKE_DL_LIBS})

add_library(dying_write MODULE dying_write.cpp)
target_link_libraries(dying_write PRIVATE ${CMAKE_DL_LIBS})
