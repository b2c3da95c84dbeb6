plait_layer(transport USES engine SOURCES
  key.cc router.cc
  shm/arena.cc shm/mapped_buffers.cc shm/mapping.cc shm/neighbour.cc shm/ring.cc
  shm/shm_transport.cc shm/shm_window.cc shm/unix_socket.cc
  tcp/endpoint.cc tcp/frames.cc tcp/handshake.cc tcp/keepalive.cc tcp/listener.cc
  tcp/switchboard.cc tcp/tcp_transport.cc)
include(ucx/ucx.cmake)
