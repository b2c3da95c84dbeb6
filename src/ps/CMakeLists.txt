plait_layer(ps USES runtime SOURCES
  agreement.cc batches.cc checkpoint.cc chores.cc client.cc files.cc gradient_sum.cc
  job.cc link.cc loans.cc manifest.cc member.cc pending_update.cc roles.cc route.cc row_kernels.cc
  row_map.cc safetensors.cc safetensors_header.cc server.cc shard.cc spec.cc store.cc waits.cc)
# These loops are vectorised by the compiler. A fused multiply-add would change the bits.
set_source_files_properties(row_kernels.cc PROPERTIES COMPILE_OPTIONS
                            "-O3;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")
