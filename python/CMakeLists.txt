find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS ${sources})
shardwright_compile_by_folder(_core)
target_sources(_core PRIVATE binding/frames.c)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(_core PRIVATE SHARDWRIGHT_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE shardwright::shardwright fmt::fmt)

if(SKBUILD)
  # In a wheel, the package's folder is the prefix.
  set_property(TARGET _core APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
  install(TARGETS _core LIBRARY DESTINATION .)
  return()
endif()

# Otherwise PYTHONPATH=build/python gives the package, with links to its sources.
set(package ${PROJECT_BINARY_DIR}/python/shardwright)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS shardwright/*.py)
file(GLOB subpackages CONFIGURE_DEPENDS shardwright/*/__init__.py)
list(TRANSFORM subpackages REPLACE "/__init__.py$" "")
foreach(linked IN LISTS modules subpackages ITEMS ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  cmake_path(GET linked FILENAME name)
  file(CREATE_LINK ${linked} ${package}/${name} SYMBOLIC)
endforeach()
