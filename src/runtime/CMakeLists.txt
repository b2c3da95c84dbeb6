plait_layer(runtime USES controller_rpc group rendezvous SOURCES
  cluster_sync.cc context.cc context_core.cc cpu_share.cc features.cc group.cc group_handle.cc
  joining.cc network.cc protocol_stack.cc require_agreement.cc runtime.cc settings.cc
  status_server.cc store_exchange.cc syncs.cc trace_file.cc work.cc)
set_source_files_properties(context.cc PROPERTIES
                            COMPILE_DEFINITIONS PLAIT_VERSION="${PROJECT_VERSION}")
