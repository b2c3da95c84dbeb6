plait_layer(base SOURCES
  blocking_wait.cc buffer_pool.cc cgroups.cc cores.cc error.cc event_count.cc failure.cc fd.cc
  fork_guard.cc json.cc loop.cc memory_limit.cc pages.cc pending_operations.cc poller.cc random.cc
  text.cc thread.cc trace.cc variants.cc wait.cc)
target_link_libraries(plait_base PUBLIC plait_fmt plait_json)
# The layers above reach {fmt}'s implementation through str_format().
target_compile_definitions(plait_base PRIVATE FMT_HEADER_ONLY)
