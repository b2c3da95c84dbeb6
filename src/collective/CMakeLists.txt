plait_layer(collective USES cluster kernels pool SOURCES
  algorithms.cc call.cc call_builder.cc hosts/agreement_check.cc hosts/block_exchange.cc
  hosts/compressed_blocks.cc hosts/fragment_codec.cc hosts/hierarchical_call.cc hosts/hierarchy.cc
  hosts/lanes.cc hosts/leader_streams.cc hosts/movement.cc hosts/reduction.cc
  hosts/straggler_probe.cc local/direct_reduction.cc local/movement.cc local/peer_reads.cc
  local/reduction.cc local/workspace.cc)
