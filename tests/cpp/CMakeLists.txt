# The system's GoogleTest if there is one; else it is downloaded.
include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2
                     GIT_SHALLOW TRUE FIND_PACKAGE_ARGS CONFIG)
FetchContent_MakeAvailable(GTest)

# Optimising tests further takes longer than running them.
add_compile_options($<$<CONFIG:Release>:-O1>)

# plait_test(LAYER [ONE_THREAD] file... [USES layer...]) builds and registers the tests of one layer,
# or those of another name that use several.
# ONE_THREAD says that they start no thread, so that ThreadSanitizer has nothing to find.
function(plait_test layer)
  cmake_parse_arguments(PARSE_ARGV 1 test ONE_THREAD "" USES)
  if(NOT test_USES)
    set(test_USES ${layer})
  endif()
  list(TRANSFORM test_USES PREPEND plait_)
  if(test_ONE_THREAD AND PLAIT_SANITIZE MATCHES thread)
    return()
  endif()
  add_executable(${layer}_test ${test_UNPARSED_ARGUMENTS})
  if(layer STREQUAL base)
    target_precompile_headers(base_test PRIVATE <gmock/gmock.h>)
  elseif(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS)
    target_precompile_headers(${layer}_test REUSE_FROM base_test)
  endif()
  target_include_directories(${layer}_test PRIVATE "${PROJECT_SOURCE_DIR}/tests/cpp")
  target_link_libraries(${layer}_test PRIVATE ${test_USES} plait_warnings GTest::gmock_main)
  add_test(NAME ${layer} COMMAND ${layer}_test)
  set_tests_properties(${layer} PROPERTIES TIMEOUT 300)
endfunction()

# The simulator's tests take longest, so they start early.
set(folders base simulator exhaustion ${layers} fuzz)
list(REMOVE_DUPLICATES folders)
foreach(layer IN LISTS folders)
  if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/${layer}/CMakeLists.txt")
    add_subdirectory(${layer})
  endif()
endforeach()
