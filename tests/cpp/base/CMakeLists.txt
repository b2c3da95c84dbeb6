plait_test(base cores_test.cc loop_test.cc loop_failure_test.cc pending_operations_test.cc)
