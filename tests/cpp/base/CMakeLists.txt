plait_test(base cores_test.cc loop_test.cc loop_failure_test.cc)
