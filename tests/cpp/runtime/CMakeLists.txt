# In one unit, plait/controller.h has to come before the `Values` of runtime_test.cc.
set(mixed mixed_plan.cc mixed_rank.cc mixed_test.cc)
plait_test(runtime one_address.cc sync_test.cc runtime_test.cc joining_test.cc ${mixed}
           USES controller)
set_source_files_properties(${mixed} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_options(runtime_test PRIVATE -Wl,--wrap=mmap,--wrap=munmap)

plait_test(sigterm sigterm_hook_test.cc USES runtime)

# Again with each rank as a host of its own, on loopback.
add_test(NAME runtime_tcp COMMAND runtime_test)
set_tests_properties(runtime_tcp PROPERTIES TIMEOUT 300
                     ENVIRONMENT "PLAIT_SHM=0;PLAIT_TRANSPORT=tcp;PLAIT_IFNAME=lo")
get_target_property(transport_sources plait_transport SOURCES)
if(transport_sources MATCHES "ucx/worker")
  add_test(NAME runtime_ucx COMMAND runtime_test --gtest_filter=Calls.*:Faults.*)
  set_tests_properties(runtime_ucx PROPERTIES TIMEOUT 300 ENVIRONMENT
    "PLAIT_SHM=0;PLAIT_TRANSPORT=ucx;PLAIT_IFNAME=lo;UCX_TLS=tcp;UCX_NET_DEVICES=lo")
endif()
