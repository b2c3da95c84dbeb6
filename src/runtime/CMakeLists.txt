plait_layer(runtime USES controller_rpc group rendezvous SOURCES
  cluster_sync.cc context.cc context_core.cc controller_world.cc cpu_share.cc
  descriptor_limit.cc features.cc group.cc
  group_handle.cc growth.cc joining.cc live_trace.cc members_file.cc network.cc newcomer.cc
  protocol_stack.cc require_agreement.cc runtime.cc settings.cc sigterm_hook.cc status_relay.cc
  status_report.cc status_responder.cc status_server.cc store_exchange.cc syncs.cc
  this_process.cc trace_file.cc work.cc)
target_link_libraries(plait_runtime PRIVATE rt)  # For timer_create() before glibc 2.34.
set_source_files_properties(context.cc PROPERTIES
                            COMPILE_DEFINITIONS PLAIT_VERSION="${PROJECT_VERSION}")
