plait_test(cluster ONE_THREAD
  admission_test.cc channel_test.cc failure_detector_test.cc failure_log_test.cc gossip_test.cc
  group_resolver_test.cc messenger_test.cc shrink_test.cc topology_test.cc)
