plait_layer(cluster USES transport SOURCES
  admission.cc channel.cc failure_log.cc gateway.cc grapevine.cc messenger.cc outpost.cc process.cc
  registrar.cc resolver.cc shrink.cc shrink_notices.cc sites.cc wait_probe.cc)
