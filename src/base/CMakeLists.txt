plait_layer(base SOURCES
  blocking_wait.cc buffers.cc cores.cc error.cc failure.cc fd.cc fork.cc loop.cc pages.cc
  pending_operations.cc poller.cc text.cc thread.cc trace.cc wait.cc)
