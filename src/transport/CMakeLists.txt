plait_layer(transport USES shm SOURCES
  job_key.cc router.cc shm/ring.cc shm/shm_transport.cc shm/unix_socket.cc tcp/connector.cc
  tcp/endpoint.cc tcp/frames.cc tcp/handshake.cc tcp/ip.cc tcp/keepalive.cc tcp/listener.cc
  tcp/tcp_transport.cc tcp/tls.cc)
target_link_libraries(plait_transport PRIVATE OpenSSL::SSL)
include(ucx/ucx.cmake)
