set(simd_sources simd/baseline.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND simd_sources simd/avx2.cc simd/avx512.cc)
  set_source_files_properties(simd/avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(simd/avx512.cc PROPERTIES
                              COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
endif()
# A fused multiply-add would change the bits. -O2 holds in debug builds too, so that no library
# function is left out of line with AVX in it; the loops are unrolled by hand, and -O3 adds nothing.
set_property(SOURCE ${simd_sources} APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=off -O2)

plait_layer(kernels USES base
            SOURCES array.cc compressor.cc copy.cc isa.cc overlap.cc pack.cc partials.cc reduce.cc
                    trim.cc types.cc value_codec.cc ${simd_sources})
