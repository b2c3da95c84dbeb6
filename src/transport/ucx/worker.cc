#include "transport/ucx/worker.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <utility>

#include "base/text.h"
#include "plait/error.h"

namespace plait::ucx {
namespace {

constexpr unsigned kMessageId = 1;
constexpr size_t kSpareBuffers = 16;

void check(ucs_status_t status, std::string_view action) {
  if (status == UCS_OK) return;
  throw Error(concat("UCX cannot ", action, ": ", Library::get().ucs_status_string(status)));
}

bool user_has_set(const std::string& name) {
  return std::getenv(("UCX_" + name).c_str()) != nullptr;  // NOLINT(concurrency-mt-unsafe): read.
}

using ContextHandle = std::unique_ptr<ucp_context, void (*)(ucp_context_h)>;

void configure(ucp_config_t* config, Seconds host_timeout, bool has_tcp) {
  const Library& ucx = Library::get();
  const auto set = [&](const std::string& lane, const std::string& name, const std::string& value) {
    if (user_has_set(lane + name)) return;
    // Before 1.17 UCX knows a lane's settings only without its name, and from then on only with it.
    const std::string key = ucx.minor_version < 17 ? name : lane + name;
    check(ucx.ucp_config_modify(config, key.c_str(), value.c_str()), "set " + key);
  };
  set("", "KEEPALIVE_INTERVAL", "1s");
  if (!has_tcp) return;
  const std::string quarter =
      concat(static_cast<int>(std::clamp(host_timeout.count() / 4, 1.0, 3600.0)), 's');
  set("TCP_", "CONN_NB", "y");     // The loop must not block.
  set("TCP_", "PUT_ENABLE", "n");  // It would let anybody who connects write to memory.
  set("TCP_", "KEEPIDLE", quarter);
  set("TCP_", "KEEPINTVL", quarter);
  set("TCP_", "KEEPCNT", "2");
}

ContextHandle start_context(Seconds host_timeout, bool has_tcp) {
  const Library& ucx = Library::get();
  ucp_config_t* read = nullptr;
  check(ucx.ucp_config_read(nullptr, nullptr, &read), "read its settings");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config(read, ucx.ucp_config_release);
  configure(config.get(), host_timeout, has_tcp);
  ucp_params_t parameters{};
  parameters.field_mask = UCP_PARAM_FIELD_FEATURES;
  parameters.features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  ucp_context_h context = nullptr;
  // Nothing newer is used, whichever headers this was built with.
  check(ucx.ucp_init_version(1, 13, &parameters, config.get(), &context), "start");
  return {context, ucx.ucp_cleanup};
}

// UCP tells its lanes only in prose, as "tcp/eth0" or "rc_verbs/mlx5_0:1".
bool has_lane(const ContextHandle& context, std::initializer_list<std::string_view> endings) {
  char* text = nullptr;
  size_t size = 0;
  FILE* const stream = ::open_memstream(&text, &size);
  if (stream == nullptr) throw std::bad_alloc();
  Library::get().ucp_context_print_info(context.get(), stream);
  (void)std::fclose(stream);
  const std::unique_ptr<char, void (*)(void*)> owned(text, std::free);
  return std::ranges::any_of(endings, [&](std::string_view ending) {
    return std::string_view(text, size).find(concat(ending, '/')) != std::string_view::npos;
  });
}

// UCX warns of settings for a lane that it does not have.
ContextHandle make_context(Seconds host_timeout) {
  ContextHandle plain = start_context(host_timeout, false);
  if (!has_lane(plain, {" tcp"})) return plain;
  return start_context(host_timeout, true);
}

ucp_worker_h make_worker(ucp_context_h context) {
  ucp_worker_params_t parameters{};
  parameters.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  parameters.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  check(Library::get().ucp_worker_create(context, &parameters, &worker), "make a worker");
  return worker;
}

}  // namespace

bool Worker::sees_rdma() { return has_lane(start_context({}, false), {"_verbs", "_mlx5", " srd"}); }

Worker::Worker(Owner& owner, Seconds host_timeout)
    : owner_(owner),
      context_(make_context(host_timeout)),
      worker_(make_worker(context_.get()), ucx_.ucp_worker_destroy) {
  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = kMessageId;
  handler.flags = UCP_AM_FLAG_WHOLE_MSG;
  handler.arg = &owner_;
  handler.cb = [](void* to, const void* /*header*/, size_t /*header_bytes*/, void* data,
                  size_t size_bytes, const ucp_am_recv_param_t* how) {
    if ((how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0) return UCS_OK;  // Not Plait's.
    const bool wants_reply = (how->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0;
    static_cast<Owner*>(to)->on_packet({static_cast<const std::byte*>(data), size_bytes},
                                       wants_reply ? how->reply_ep : nullptr);
    return UCS_OK;
  };
  check(ucx_.ucp_worker_set_am_recv_handler(worker_.get(), &handler), "receive active messages");
  check(ucx_.ucp_worker_get_efd(worker_.get(), &fd_), "wake a sleeping thread");

  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  check(ucx_.ucp_worker_query(worker_.get(), &attributes), "tell its address");
  const auto* const address = reinterpret_cast<const std::byte*>(attributes.address);
  address_.assign(address, address + attributes.address_length);
  ucx_.ucp_worker_release_address(worker_.get(), attributes.address);
}

Worker::~Worker() {
  // A forced close needs nothing of the peer, but may take a few steps.
  const Time deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  while (closing_ > 0 && std::chrono::steady_clock::now() < deadline) progress();
}

void Worker::open(Endpoint& endpoint, Bytes address) {
  ucp_ep_params_t parameters{};
  parameters.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                          UCP_EP_PARAM_FIELD_ERR_HANDLER;
  parameters.address = reinterpret_cast<const ucp_address_t*>(address.data());
  parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  parameters.err_handler.arg = this;
  parameters.err_handler.cb = [](void* worker, ucp_ep_h handle, ucs_status_t status) {
    static_cast<Worker*>(worker)->on_error(handle, status);
  };
  ucp_ep_h handle = nullptr;
  const ucs_status_t status = ucx_.ucp_ep_create(worker_.get(), &parameters, &handle);
  if (status != UCS_OK) return fail(endpoint, status);
  endpoint.handle = handle;
  endpoints_.push_back(&endpoint);
}

void Worker::on_error(ucp_ep_h handle, ucs_status_t status) {
  const auto endpoint = std::ranges::find(endpoints_, handle, &Endpoint::handle);
  if (endpoint != endpoints_.end()) fail(**endpoint, status);
}

void Worker::fail(Endpoint& endpoint, ucs_status_t status) {
  if (endpoint.failure == UCS_OK) endpoint.failure = status;
  failures_ = true;
}

void Worker::close(Endpoint& endpoint) {
  endpoint.failure = UCS_OK;
  endpoint.pending_bytes = 0;
  if (endpoint.handle == nullptr) return;
  std::erase(endpoints_, &endpoint);
  for (Sending& sending : sending_) {
    if (sending.endpoint == &endpoint) sending.endpoint = nullptr;
  }
  ucp_request_param_t parameters{};
  parameters.op_attr_mask =
      UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  parameters.flags = UCP_EP_CLOSE_FLAG_FORCE;
  parameters.user_data = this;
  parameters.cb.send = [](void* request, ucs_status_t /*status*/, void* worker) {
    --static_cast<Worker*>(worker)->closing_;
    Library::get().ucp_request_free(request);
  };
  void* const request = ucx_.ucp_ep_close_nbx(std::exchange(endpoint.handle, nullptr), &parameters);
  if (UCS_PTR_IS_PTR(request)) ++closing_;
}

void Worker::send(Endpoint& to, Bytes head, Pieces body, bool wants_reply) {
  if (to.handle == nullptr || to.failure != UCS_OK) return;
  post(to.handle, &to, head, body, wants_reply ? uint32_t{UCP_AM_SEND_FLAG_REPLY} : 0);
}

void Worker::reply(ucp_ep_h to, Bytes packet) { post(to, nullptr, packet, {}, 0); }

void Worker::post(ucp_ep_h to, Endpoint* endpoint, Bytes head, Pieces body, uint32_t flags) {
  if (spare_.empty()) spare_.emplace_back();
  sending_.splice(sending_.begin(), spare_, spare_.begin());
  Sending& sending = sending_.front();
  sending.worker = this;
  sending.endpoint = endpoint;
  sending.self = sending_.begin();
  sending.bytes.assign(head.begin(), head.end());
  for (const Bytes piece : body) {
    sending.bytes.insert(sending.bytes.end(), piece.begin(), piece.end());
  }
  if (endpoint != nullptr) endpoint->pending_bytes += sending.bytes.size();

  ucp_request_param_t parameters{};
  parameters.op_attr_mask =
      UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  parameters.flags = flags | UCP_AM_SEND_FLAG_EAGER;
  parameters.user_data = &sending;
  parameters.cb.send = [](void* request, ucs_status_t status, void* data) {
    Sending& ended = *static_cast<Sending*>(data);
    ended.worker->end(ended, status);
    Library::get().ucp_request_free(request);
  };
  void* const request = ucx_.ucp_am_send_nbx(to, kMessageId, nullptr, 0, sending.bytes.data(),
                                             sending.bytes.size(), &parameters);
  if (!UCS_PTR_IS_PTR(request)) end(sending, UCS_PTR_STATUS(request));
}

void Worker::end(Sending& sending, ucs_status_t status) {
  if (sending.endpoint != nullptr) {
    sending.endpoint->pending_bytes -= sending.bytes.size();
    if (status != UCS_OK) fail(*sending.endpoint, status);
  }
  spare_.splice(spare_.begin(), sending_, sending.self);
  if (spare_.size() > kSpareBuffers) spare_.pop_back();
}

}  // namespace plait::ucx
