plait_layer(cluster USES transport SOURCES
  admission.cc channel.cc gateway.cc grapevine.cc messenger.cc outpost.cc process.cc registrar.cc
  resolver.cc shrink.cc sites.cc wait_probe.cc)
