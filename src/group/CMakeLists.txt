plait_layer(group USES collective engine SOURCES
  blocking_call.cc call_site.cc call_submitter.cc collective_trace.cc group_core.cc
  group_services.cc group_workspaces.cc held_calls.cc key_resolution.cc keyed_calls.cc mismatch.cc
  ordered_calls.cc pending_calls.cc point_to_point.cc stalled_call.cc)
