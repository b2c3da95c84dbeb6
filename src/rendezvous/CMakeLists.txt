plait_layer(rendezvous USES transport SOURCES
  bootstrap.cc bootstrap_info.cc bootstrap_waiter.cc join_address.cc join_connection.cc
  join_dialler.cc join_listener.cc launch.cc pmi.cc)
target_link_libraries(plait_rendezvous PUBLIC ${CMAKE_DL_LIBS})

# Only PMIx's header is needed to build. Its library is loaded at run time, if a launcher offers it.
option(PLAIT_PMIX "Build the PMIx rendezvous if PMIx's header is found" ON)
find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
  pkg_get_variable(pmix_folder pmix includedir)
endif()
find_program(mpirun mpirun NO_CACHE)
cmake_path(GET mpirun PARENT_PATH mpirun_folder)
find_path(PLAIT_PMIX_INCLUDE_DIR pmix.h DOC "The folder that holds pmix.h"
  PATHS ${pmix_folder} /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/pmix2/include
        $ENV{CONDA_PREFIX}/include ${mpirun_folder}/../include)

if(PLAIT_PMIX AND PLAIT_PMIX_INCLUDE_DIR)
  message(STATUS "Building with PMIx from ${PLAIT_PMIX_INCLUDE_DIR}")
  target_sources(plait_rendezvous PRIVATE pmix.cc)
  # Searched last, since a conda prefix may also hold another version of {fmt}.
  target_compile_options(plait_rendezvous PRIVATE "-idirafter${PLAIT_PMIX_INCLUDE_DIR}")
else()
  message(STATUS "Building without PMIx; for Open MPI across hosts, install libpmix-dev")
  target_sources(plait_rendezvous PRIVATE pmix_absent.cc)
endif()
