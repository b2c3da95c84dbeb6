plait_test(kernels ONE_THREAD
           array_test.cc compression_test.cc copy_test.cc reduce_test.cc reference.cc strided_test.cc)
set_source_files_properties(reference.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=off
                                                    SKIP_PRECOMPILE_HEADERS ON)

add_test(NAME kernels_symbols
         COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" "-DOBJECTS=$<TARGET_OBJECTS:plait_kernels>"
                 -P "${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake")
