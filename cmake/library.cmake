# libplait: all layers in one shared library, with its headers and CMake package.

list(TRANSFORM layers PREPEND plait_ OUTPUT_VARIABLE layer_targets)
list(TRANSFORM layer_targets REPLACE "/" "_")
add_library(plait SHARED)
add_library(plait::plait ALIAS plait)
foreach(target IN LISTS layer_targets)
  target_sources(plait PRIVATE $<TARGET_OBJECTS:${target}>)
endforeach()
set_target_properties(plait PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(plait PRIVATE Threads::Threads OpenSSL::SSL ${CMAKE_DL_LIBS} rt)
target_link_options(plait PRIVATE -Wl,-Bsymbolic-functions)
target_compile_features(plait PUBLIC cxx_std_20)
target_include_directories(plait PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                        $<INSTALL_INTERFACE:include>)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(plait-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS plait EXPORT plait LIBRARY DESTINATION lib)
install(DIRECTORY include/plait DESTINATION include)
install(EXPORT plait FILE plait-config.cmake NAMESPACE plait:: DESTINATION lib/cmake/plait)
install(FILES "${PROJECT_BINARY_DIR}/plait-config-version.cmake" DESTINATION lib/cmake/plait)
