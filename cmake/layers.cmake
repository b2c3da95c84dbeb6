# plait_layer(NAME [USES layer...] SOURCES file...) defines the target plait_NAME for src/NAME.
# A NAME such as controller/rpc gives plait_controller_rpc.
#
# Code includes headers as "layer/file.h", but src/ is on nobody's include path: each target
# exports a folder that holds only a link to its own. So including a higher layer cannot compile.
function(plait_layer folder)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "USES;SOURCES")
  string(REPLACE "/" "_" name "${folder}")
  set(root "${PROJECT_BINARY_DIR}/layers/${name}")
  get_filename_component(parent "${root}/${folder}" DIRECTORY)
  file(MAKE_DIRECTORY "${parent}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/src/${folder}" "${root}/${folder}" SYMBOLIC)

  add_library(plait_${name} STATIC ${layer_SOURCES})
  target_include_directories(plait_${name} PUBLIC "${root}" "${PROJECT_SOURCE_DIR}/include")
  list(TRANSFORM layer_USES PREPEND plait_)
  target_link_libraries(plait_${name} PUBLIC ${layer_USES} Threads::Threads PRIVATE plait_warnings)
endfunction()
