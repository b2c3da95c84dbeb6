# The libraries that every build needs. UCX and PMIx are optional, and their layers look for them.

include(FetchContent)
find_package(Threads REQUIRED)

find_package(OpenSSL 1.1.1 QUIET COMPONENTS Crypto SSL)
if(NOT OpenSSL_FOUND)
  message(FATAL_ERROR "Plait needs OpenSSL's headers: install libssl-dev or openssl-devel.")
endif()

# pip installs the header-only libraries as build requirements, somewhere on Python's path.
set(python_path "")
find_package(Python QUIET COMPONENTS Interpreter)
if(Python_FOUND)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*sys.path, sep=';')"
                  OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

# Defines the target plait_NAME for a header-only library. It takes the first of: the Python
# package's `wheel_folder`, the system's headers, and the release `tag` of `repository`.
function(plait_header_library name header wheel_folder repository tag)
  list(TRANSFORM python_path APPEND "/${wheel_folder}" OUTPUT_VARIABLE hints)
  # Not cached: pip's build environment is a new folder each time.
  find_path(folder "${header}" HINTS ${hints} NO_CACHE)
  if(NOT folder)
    # A SOURCE_SUBDIR that does not exist keeps the library's own CMake project out of this build.
    FetchContent_Declare(${name} GIT_REPOSITORY "${repository}" GIT_TAG ${tag} GIT_SHALLOW TRUE
                         SOURCE_SUBDIR headers-only)
    message(STATUS "Fetching ${name} ${tag}; install ${ARGN} to build without a network")
    FetchContent_MakeAvailable(${name})
    set(folder "${${name}_SOURCE_DIR}/include")
  endif()
  add_library(plait_${name} INTERFACE)
  target_include_directories(plait_${name} SYSTEM INTERFACE "${folder}")
endfunction()

plait_header_library(fmt fmt/core.h cmeel.prefix/include
                     https://github.com/fmtlib/fmt.git 12.1.0 libfmt-dev)
plait_header_library(json nlohmann/json.hpp nlohmann_json/include
                     https://github.com/nlohmann/json.git v3.12.0 nlohmann-json3-dev)
