find_package(yaml-cpp REQUIRED)
pkg_check_modules(re2 REQUIRED IMPORTED_TARGET GLOBAL re2)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(shardwright_runtime STATIC ${sources})
target_include_directories(shardwright_runtime PUBLIC include)
target_link_libraries(shardwright_runtime
  PUBLIC shardwright_formats
  PRIVATE yaml-cpp PkgConfig::re2 Threads::Threads ${CMAKE_DL_LIBS})

include(policy/shipped.cmake)
