#pragma once

#include <ucp/api/ucp.h>

namespace plait::ucx {

#define PLAIT_UCX_FUNCTIONS(X)      \
  X(ucp_am_send_nbx)                \
  X(ucp_cleanup)                    \
  X(ucp_config_modify)              \
  X(ucp_config_read)                \
  X(ucp_config_release)             \
  X(ucp_context_print_info)         \
  X(ucp_ep_close_nbx)               \
  X(ucp_ep_create)                  \
  X(ucp_get_version)                \
  X(ucp_get_version_string)         \
  X(ucp_init_version)               \
  X(ucp_request_free)               \
  X(ucp_worker_arm)                 \
  X(ucp_worker_create)              \
  X(ucp_worker_destroy)             \
  X(ucp_worker_get_efd)             \
  X(ucp_worker_progress)            \
  X(ucp_worker_query)               \
  X(ucp_worker_release_address)     \
  X(ucp_worker_set_am_recv_handler) \
  X(ucs_status_string)

// Pointers to the functions of the installed libucp. It is loaded at run time, so that Plait also
// runs without it. Immutable once get() has returned, so any thread may use it.
struct Library {
  // Loads the library on first use, and never unloads it. Throws Error if it is missing or too old.
  static const Library& get();

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define PLAIT_DECLARE(function) decltype(&::function) function = nullptr;
  PLAIT_UCX_FUNCTIONS(PLAIT_DECLARE)
#undef PLAIT_DECLARE

  unsigned minor_version = 0;
};

}  // namespace plait::ucx
