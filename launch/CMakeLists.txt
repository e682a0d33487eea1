find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS command/*.cpp)
add_executable(shardwright_command ${sources})
shardwright_compile_by_folder(shardwright_command)
set_target_properties(shardwright_command PROPERTIES OUTPUT_NAME shardwright)
target_include_directories(shardwright_command PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(shardwright_command
  PRIVATE shardwright::shardwright CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
# Nothing there is hot, and CLI11 is slow to optimise.
set_source_files_properties(command/command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The trainer sees the public headers only, as a user's program does.
add_executable(shardwright-train trainer/train.cpp trainer/network.cpp)
target_link_libraries(shardwright-train PRIVATE shardwright::shardwright CLI11::CLI11)
set_source_files_properties(trainer/train.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_compile_definitions(shardwright_command PRIVATE SHARDWRIGHT_VERSION="${PROJECT_VERSION}")
