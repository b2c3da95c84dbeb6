# plait._core, the extension module. scikit-build-core installs it at the package's root.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN plait
  src/arguments.cc src/arrays.cc src/call_site.cc src/code_origin.cc src/collectives.cc
  src/controller.cc src/engine.cc src/errors.cc src/frame_cache.cc src/frames.cc src/gil.cc
  src/group.cc src/module.cc src/pipeline.cc src/pipeline_messages.cc src/pool.cc
  src/ps.cc src/ps_checkpoint.cc
  src/ps_collection.cc src/ps_keys.cc src/python_ref.cc src/stacks.cc src/texts.cc
  src/user_code.cc src/work.cc)
# It includes CPython's internal headers.
set_source_files_properties(src/frames.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
get_directory_property(targets BUILDSYSTEM_TARGETS)
list(REMOVE_ITEM targets _core)  # That leaves nanobind's own library.
set_target_properties(${targets} PROPERTIES UNITY_BUILD OFF)
target_link_libraries(_core PRIVATE plait::plait plait_warnings ${CMAKE_DL_LIBS})
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _core LIBRARY DESTINATION .)
