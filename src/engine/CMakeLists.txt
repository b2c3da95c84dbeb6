plait_layer(engine USES kernels pool SOURCES
  copy.cc dependency_graph.cc engine.cc hazards.cc scheduler.cc workers.cc)
