plait_layer(guard USES runtime SOURCES
  aborter.cc agent.cc call.cc coordinator.cc deadlocks.cc guard.cc matcher.cc messages.cc
  recorder.cc report.cc report_builder.cc straggler_detector.cc)
