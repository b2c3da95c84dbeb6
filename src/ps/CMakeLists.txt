plait_layer(ps USES runtime SOURCES
  blocking_client.cc blocking_server.cc job.cc job_channel.cc job_core.cc job_options.cc
  replacements.cc roles.cc row_kernels.cc shard_map.cc shared_batches.cc table_spec.cc text_keys.cc
  checkpoint/chain.cc checkpoint/checkpoint.cc checkpoint/checkpoint_task.cc checkpoint/crc32c.cc
  checkpoint/file.cc checkpoint/file_system.cc checkpoint/inspect.cc checkpoint/manifest.cc
  checkpoint/pending_save.cc checkpoint/row_file_reader.cc checkpoint/safetensors.cc
  checkpoint/safetensors_header.cc checkpoint/worker_tables.cc
  serving/read_only_checkpoint.cc serving/served_table.cc
  client/client.cc client/client_rows.cc client/requests.cc client/sharded_batch.cc
  collection/bag_kernels.cc collection/collection.cc collection/lookup_state.cc
  net/link.cc net/node.cc net/peers.cc
  server/fill.cc server/gradient_sum.cc server/replica.cc server/server.cc server/state_machine.cc
  server/state_machine_snapshot.cc server/state_machine_steps.cc
  store/deferred_update.cc store/row_map.cc store/shard.cc store/store.cc)
# These loops are vectorised by the compiler. A fused multiply-add would change the bits.
set_source_files_properties(row_kernels.cc collection/bag_kernels.cc PROPERTIES COMPILE_OPTIONS
                            "-O3;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")
