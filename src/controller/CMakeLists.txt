plait_layer(controller USES runtime SOURCES
  controller.cc replacement.cc worker.cc)
