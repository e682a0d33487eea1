add_library(shardwright_nccl MODULE nccl_transport.cpp)
target_include_directories(shardwright_nccl
  PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/shard/include)
target_include_directories(shardwright_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
# The loader takes a libnccl.so.2 that the process already has, such as PyTorch's.
target_link_libraries(shardwright_nccl PRIVATE ${NCCL_LIBRARY} CUDA::cudart Threads::Threads)
target_link_options(shardwright_nccl PRIVATE LINKER:--no-undefined,--enable-new-dtags)
set_target_properties(shardwright_nccl PROPERTIES
  INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)

include(GNUInstallDirs)
install(TARGETS shardwright_nccl LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
