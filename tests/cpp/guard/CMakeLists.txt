plait_test(guard ONE_THREAD deadlocks_test.cc guarded_job.cc matcher_test.cc simulated_test.cc
           USES guard simulator)
plait_test(aborter aborter_test.cc USES guard)
