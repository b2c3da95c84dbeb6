plait_layer(guard USES runtime SOURCES
  agent.cc call.cc coordinator.cc deadlocks.cc enforcer.cc guard.cc inquiry.cc matcher.cc
  messages.cc recorder.cc report.cc stragglers.cc)
