plait_layer(controller USES runtime SOURCES
  controller.cc worker.cc)
