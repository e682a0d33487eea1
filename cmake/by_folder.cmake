# Compiles the sources of each of a target's folders as one unit. They share most of their headers
# and templates, so a full build takes under half the time. Private names must differ within a folder.
function(shardwright_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${SHARDWRIGHT_BY_FOLDER} UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header, and would warn of its private types.
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} name)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name})
  endforeach()
endfunction()
