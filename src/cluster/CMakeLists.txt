plait_layer(cluster USES transport SOURCES
  keyed_mailbox.cc mailboxes.cc messenger.cc process.cc roster.cc topology.cc
  admission/admission.cc admission/gateway.cc groups/channel.cc
  groups/group_leader.cc groups/group_resolver.cc groups/shrink.cc groups/shrink_alerts.cc
  liveness/failure_detector.cc liveness/failure_log.cc liveness/gossip.cc liveness/wait_probe.cc)
