# shardwright_add_mpi_test(<name> RANKS <n>... [SOURCES <file>...] [LIBRARIES <library>...]
#                          [ARGS <argument>...] [ENVIRONMENT <NAME=VALUE>...] [LABELS <label>...]
#                          [TIMEOUT <seconds>] [DEADLINE <seconds>] [WORKING_DIRECTORY <folder>])
#
# Adds the CTest test <name>.np<n> for each number of ranks. The program is the target <name>: an
# existing one, or else one made of SOURCES, by default <name>.cpp. TIMEOUT is CTest's limit for a
# whole run, and DEADLINE the kit's limit for each test in it.
function(shardwright_add_mpi_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "TIMEOUT;DEADLINE;WORKING_DIRECTORY"
    "RANKS;SOURCES;LIBRARIES;ARGS;ENVIRONMENT;LABELS")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "shardwright_add_mpi_test: unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  if(NOT "${arg_RANKS}" MATCHES "^[1-9][0-9]*(;[1-9][0-9]*)*$")
    message(FATAL_ERROR "shardwright_add_mpi_test: RANKS takes numbers above zero, as in RANKS 2 4")
  endif()
  if(NOT TARGET shardwright::testing)
    message(FATAL_ERROR "shardwright_add_mpi_test: the test kit needs MPI and GoogleTest 1.12, "
      "both here and when Shardwright is built")
  endif()
  if(NOT MPIEXEC_EXECUTABLE)
    message(FATAL_ERROR "shardwright_add_mpi_test: found no MPI launcher; set MPIEXEC_EXECUTABLE")
  endif()

  if(NOT TARGET ${name})
    add_executable(${name})
    if(NOT arg_SOURCES)
      set(arg_SOURCES ${name}.cpp)
    endif()
  endif()
  target_sources(${name} PRIVATE ${arg_SOURCES})
  # Not target_link_libraries, whose two signatures cannot be mixed on the caller's target.
  set_property(TARGET ${name} APPEND PROPERTY LINK_LIBRARIES shardwright::testing ${arg_LIBRARIES})

  # Lets Open MPI 4 and 5 start more ranks than there are cores, also in a container, as root.
  set(environment OMPI_MCA_rmaps_base_oversubscribe=1
    PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)
  if(DEFINED arg_DEADLINE)
    list(APPEND environment SHARDWRIGHT_TEST_DEADLINE=${arg_DEADLINE})
  endif()
  separate_arguments(before UNIX_COMMAND "${MPIEXEC_PREFLAGS}")
  separate_arguments(after UNIX_COMMAND "${MPIEXEC_POSTFLAGS}")
  foreach(ranks IN LISTS arg_RANKS)
    set(test ${name}.np${ranks})
    add_test(NAME ${test} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} ${ranks} ${before}
      $<TARGET_FILE:${name}> ${after} ${arg_ARGS})
    set_tests_properties(${test} PROPERTIES PROCESSORS ${ranks}
      ENVIRONMENT "${environment};${arg_ENVIRONMENT}")
    foreach(property TIMEOUT LABELS WORKING_DIRECTORY)
      if(DEFINED arg_${property})
        set_tests_properties(${test} PROPERTIES ${property} "${arg_${property}}")
      endif()
    endforeach()
  endforeach()
endfunction()
