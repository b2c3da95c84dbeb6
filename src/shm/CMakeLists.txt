plait_layer(shm USES base SOURCES
  arena.cc local_peer.cc mapped_buffers.cc mapping.cc)
