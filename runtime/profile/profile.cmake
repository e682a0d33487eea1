pkg_check_modules(unwind REQUIRED IMPORTED_TARGET GLOBAL libunwind)
pkg_check_modules(dw REQUIRED IMPORTED_TARGET GLOBAL libdw)
find_package(nlohmann_json REQUIRED)
# libunwind also defines the functions that throw exceptions, so GCC's must come before it.
target_link_libraries(shardwright_runtime
  PRIVATE gcc_s PkgConfig::unwind PkgConfig::dw nlohmann_json::nlohmann_json)

# Compiles the page into the library, so that it needs no installed files.
foreach(part html css js)
  set(page_file ${CMAKE_CURRENT_LIST_DIR}/page/page.${part})
  file(READ ${page_file} page_${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page_file})
endforeach()
string(REPLACE "/*STYLE*/" "${page_css}" page "${page_html}")
string(REPLACE "/*SCRIPT*/" "${page_js}" page "${page}")
string(REPLACE "/*REPORT*/" ")page\";\nconstexpr std::string_view kPageAfterReport = R\"page("
  page "${page}")
file(CONFIGURE OUTPUT generated/profile_page.inc @ONLY
  CONTENT "constexpr std::string_view kPageBeforeReport = R\"page(@page@)page\";\n")
