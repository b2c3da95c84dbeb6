# A program of its own, since it replaces operator new and pthread_create.
plait_test(exhaustion shortage.cc small_job.cc engine_test.cc job_test.cc USES controller ps pipeline)
target_link_options(exhaustion_test PRIVATE -Wl,--wrap=mmap)
