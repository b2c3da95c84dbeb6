plait_test(transport byte_stream_test.cc conformance_test.cc job_key_test.cc test_network.cc
  tls_test.cc)
target_link_libraries(transport_test PRIVATE plait_simulator)

# UCX through its own TCP lane, on loopback only, and then through its shared-memory lanes.
set_tests_properties(transport PROPERTIES ENVIRONMENT "UCX_TLS=tcp;UCX_NET_DEVICES=lo")
add_test(NAME transport_ucx_shm COMMAND transport_test --gtest_filter=*/ucx)
set_tests_properties(transport_ucx_shm PROPERTIES TIMEOUT 300
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  ENVIRONMENT "UCX_TLS=posix;UCX_POSIX_ERROR_HANDLING=y;LSAN_OPTIONS=suppressions=ucx_leaks.txt")
