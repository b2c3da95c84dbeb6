plait_layer(collective USES cluster SOURCES
  algorithms.cc benches.cc blocking_call.cc board.cc call.cc call_builder.cc
  direct_reduction.cc disagreement.cc group_core.cc held_calls.cc key_resolution.cc keyed_calls.cc
  movement.cc ordered_calls.cc peer_reads.cc point_to_point.cc reduction.cc services.cc stall.cc
  traced.cc hosts/agreement.cc hosts/exchange.cc hosts/hierarchy.cc hosts/inquiry.cc
  hosts/movement.cc hosts/reduction.cc hosts/wires.cc)
