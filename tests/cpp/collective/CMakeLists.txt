plait_test(collective
  call_test.cc held_calls_test.cc keyed_calls_test.cc leader_streams_test.cc point_to_point_test.cc
  straggler_probe_test.cc workspace_test.cc USES group)
