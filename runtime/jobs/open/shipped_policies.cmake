# Compiles the policies in configs/ into the library, so that they need no installed files.
file(GLOB policies CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/configs/*.yaml)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${policies})

set(rows "")
foreach(policy IN LISTS policies)
  cmake_path(GET policy STEM LAST_ONLY name)
  file(READ ${policy} yaml)
  string(APPEND rows "ShippedPolicy{\"${name}\", R\"yaml(${yaml})yaml\"},\n")
endforeach()
file(CONFIGURE OUTPUT generated/shipped_policies.inc CONTENT "@rows@" @ONLY)
target_include_directories(shardwright_runtime PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
