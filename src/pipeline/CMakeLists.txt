plait_layer(pipeline USES runtime SOURCES
  actor_scheduler.cc driver.cc dry_run.cc graph.cc packet.cc packet_streams.cc plan.cc runner.cc
  step_protocol.cc wait_graph.cc)
