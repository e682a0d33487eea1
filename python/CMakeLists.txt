find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# It keeps to the stable ABI only in a wheel that asks for that, as launch/wheel does.
file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
shardwright_compile_by_folder(_core)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(_core PRIVATE SHARDWRIGHT_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE shardwright::shardwright fmt::fmt)

# A wheel for the stable ABI has a reader of frames for each Python that it knows of.
set(SHARDWRIGHT_LATER_PYTHONS "" CACHE STRING "Interpreters that such a wheel is also to profile")
set(frame_readers "")
foreach(python ${Python_EXECUTABLE} ${SHARDWRIGHT_LATER_PYTHONS})
  execute_process(COMMAND ${python} -c
    "import sysconfig as s; print(s.get_config_var('SOABI'), s.get_path('include'), sep=';', end='')"
    OUTPUT_VARIABLE facts COMMAND_ERROR_IS_FATAL ANY)
  list(POP_FRONT facts abi headers)
  add_library(frames-${abi} MODULE frames/frames.c)
  set_target_properties(frames-${abi} PROPERTIES PREFIX "" OUTPUT_NAME _frames.${abi})
  target_include_directories(frames-${abi} PRIVATE ${PROJECT_SOURCE_DIR} ${headers})
  list(APPEND frame_readers frames-${abi})
endforeach()
add_dependencies(_core ${frame_readers})

if(SKBUILD)
  # In a wheel, the package's folder is the prefix.
  set_property(TARGET _core APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")
  install(TARGETS _core ${frame_readers} LIBRARY DESTINATION .)
  return()
endif()

# Otherwise PYTHONPATH=build/python gives the package, with links to its sources.
set(package ${PROJECT_BINARY_DIR}/python/shardwright)
set_target_properties(_core ${frame_readers} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS shardwright/*.py)
file(GLOB subpackages CONFIGURE_DEPENDS shardwright/*/__init__.py)
list(TRANSFORM subpackages REPLACE "/__init__.py$" "")
foreach(linked IN LISTS modules subpackages ITEMS ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  cmake_path(GET linked FILENAME name)
  file(CREATE_LINK ${linked} ${package}/${name} SYMBOLIC)
endforeach()
