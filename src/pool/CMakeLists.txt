plait_layer(pool USES base SOURCES
  fork_join.cc pool.cc)
