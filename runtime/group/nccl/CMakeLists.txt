add_library(shardwright_nccl MODULE nccl_transport.cpp)
target_include_directories(shardwright_nccl
  PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/shard/include)
target_link_libraries(shardwright_nccl PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(shardwright_nccl PRIVATE LINKER:--no-undefined)
