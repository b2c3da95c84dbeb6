plait_layer(runtime USES collective SOURCES
  bootstrap.cc cluster_sync.cc context.cc controller.cc features.cc group.cc group_handle.cc
  launch.cc network.cc node.cc orders.cc parcel.cc placement.cc runtime.cc settings.cc status.cc
  syncs.cc ticket.cc trace_file.cc work.cc worker.cc
  joining.cc share.cc store_exchange.cc
  routes/direct.cc routes/pmi.cc routes/pmix.cc routes/stored.cc routes/vigil.cc)
set_source_files_properties(context.cc PROPERTIES
                            COMPILE_DEFINITIONS PLAIT_VERSION="${PROJECT_VERSION}")
target_link_libraries(plait_runtime PUBLIC ${CMAKE_DL_LIBS})
