plait_test(base cores_test.cc coroutine_test.cc loop_test.cc loop_failure_test.cc
           pending_operations_test.cc variants_test.cc trace_test.cc wait_test.cc wire_test.cc)
