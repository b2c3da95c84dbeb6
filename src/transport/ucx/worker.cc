// Configures UCX, and drives one UCP worker and its endpoints through UCX's C API. A lane is one of
// UCX's own transports, such as tcp or rc_verbs. There is no lock here: the owner holds the event
// loop's lock, and UCX's callbacks run inside this class's calls.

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
  throw Error(str_format("UCX cannot {}: {}", action, Library::get().ucs_status_string(status)));
}

bool user_has_set(const std::string& name) {
  return std::getenv(("UCX_" + name).c_str()) != nullptr;  // NOLINT(concurrency-mt-unsafe): read.
}

using ContextHandle = std::unique_ptr<ucp_context, void (*)(ucp_context_h)>;

// Sets Plait's defaults, except those that the user has set through UCX's variables.
void configure(ucp_config_t* config, Seconds host_timeout, bool has_tcp) {
  const Library& ucx = Library::get();
  const auto set = [&](const std::string& lane, const std::string& name, const std::string& value) {
    if (user_has_set(lane + name)) return;
    // Before 1.17 a lane's settings have no prefix in this call. From then on they need it.
    const std::string key = ucx.minor_version < 17 ? name : lane + name;
    check(ucx.ucp_config_modify(config, key.c_str(), value.c_str()), "set " + key);
  };
  set("", "KEEPALIVE_INTERVAL", "1s");
  if (!has_tcp) return;
  const std::string quarter =
      str_format("{}s", static_cast<int>(std::clamp(host_timeout.count() / 4, 1.0, 3600.0)));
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
  // Asks for API 1.13, whichever headers this was built with, since nothing newer is used.
  check(ucx.ucp_init_version(1, 13, &parameters, config.get(), &context), "start");
  return {context, ucx.ucp_cleanup};
}

// Whether the name of some lane has one of these endings. UCP lists its lanes only in a printed
// report, as "tcp/eth0" or "rc_verbs/mlx5_0:1".
bool has_lane(const ContextHandle& context, std::initializer_list<std::string_view> endings) {
  char* text = nullptr;
  size_t size = 0;
  FILE* const stream = ::open_memstream(&text, &size);
  if (stream == nullptr) throw std::bad_alloc();
  Library::get().ucp_context_print_info(context.get(), stream);
  (void)std::fclose(stream);
  const std::unique_ptr<char, void (*)(void*)> owned(text, std::free);
  return std::ranges::any_of(endings, [&](std::string_view ending) {
    return std::string_view(text, size).find(str_format("{}/", ending)) != std::string_view::npos;
  });
}

// UCX warns of settings for a lane that it lacks. So start it once to look for the TCP lane, and
// again with that lane's settings if it is there.
ContextHandle make_context(Seconds host_timeout) {
  ContextHandle plain = start_context(host_timeout, /*has_tcp=*/false);
  if (!has_lane(plain, {" tcp"})) return plain;
  return start_context(host_timeout, /*has_tcp=*/true);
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

bool Worker::sees_rdma() {
  return has_lane(start_context(/*host_timeout=*/{}, /*has_tcp=*/false),
                  {"_verbs", "_mlx5", " srd"});
}

Worker::Worker(OnPacket on_packet, Seconds host_timeout)
    : on_packet_(std::move(on_packet)),
      context_(make_context(host_timeout)),
      worker_(make_worker(context_.get()), ucx_.ucp_worker_destroy) {
  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = kMessageId;
  handler.flags = UCP_AM_FLAG_WHOLE_MSG;
  handler.arg = this;
  handler.cb = [](void* to, const void* /*header*/, size_t /*header_bytes*/, void* data,
                  size_t size_bytes, const ucp_am_recv_param_t* how) {
    // Plait sends only eager messages, so one that uses UCX's RNDV protocol is an outsider's.
    if ((how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0) return UCS_OK;
    const bool wants_reply = (how->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0;
    static_cast<Worker*>(to)->on_packet_({static_cast<const std::byte*>(data), size_bytes},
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
  // A forced close needs no answer from the peer, but may take a few calls of progress().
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
  parameters.err_handler.cb = [](void* data, ucp_ep_h failed, ucs_status_t status) {
    Worker& worker = *static_cast<Worker*>(data);
    const auto found = std::ranges::find(worker.endpoints_, failed, &Endpoint::handle);
    if (found != worker.endpoints_.end()) worker.fail(**found, status);
  };
  ucp_ep_h handle = nullptr;
  const ucs_status_t status = ucx_.ucp_ep_create(worker_.get(), &parameters, &handle);
  if (status != UCS_OK) return fail(endpoint, status);
  endpoint.handle = handle;
  endpoints_.push_back(&endpoint);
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
  for (SendRequest& send : sends_) {
    if (send.endpoint == &endpoint) send.endpoint = nullptr;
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

void Worker::send(Endpoint& to, Bytes header, ByteSpans body, bool wants_reply) {
  if (to.handle == nullptr || to.failure != UCS_OK) return;
  post(to.handle, &to, header, body, wants_reply ? uint32_t{UCP_AM_SEND_FLAG_REPLY} : 0);
}

void Worker::post(ucp_ep_h to, Endpoint* endpoint, Bytes header, ByteSpans body, uint32_t flags) {
  if (spare_sends_.empty()) spare_sends_.emplace_back();
  sends_.splice(sends_.begin(), spare_sends_, spare_sends_.begin());
  SendRequest& send = sends_.front();
  send.worker = this;
  send.endpoint = endpoint;
  send.self = sends_.begin();
  send.bytes.assign(header.begin(), header.end());
  for (const Bytes part : body) send.bytes.insert(send.bytes.end(), part.begin(), part.end());
  if (endpoint != nullptr) endpoint->pending_bytes += send.bytes.size();

  ucp_request_param_t parameters{};
  parameters.op_attr_mask =
      UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  parameters.flags = flags | UCP_AM_SEND_FLAG_EAGER;
  parameters.user_data = &send;
  parameters.cb.send = [](void* request, ucs_status_t status, void* data) {
    SendRequest& ended = *static_cast<SendRequest*>(data);
    ended.worker->finish_send(ended, status);
    Library::get().ucp_request_free(request);
  };
  void* const request = ucx_.ucp_am_send_nbx(to, kMessageId, nullptr, 0, send.bytes.data(),
                                             send.bytes.size(), &parameters);
  if (!UCS_PTR_IS_PTR(request)) finish_send(send, UCS_PTR_STATUS(request));
}

void Worker::finish_send(SendRequest& send, ucs_status_t status) {
  if (send.endpoint != nullptr) {
    send.endpoint->pending_bytes -= send.bytes.size();
    if (status != UCS_OK) fail(*send.endpoint, status);
  }
  spare_sends_.splice(spare_sends_.begin(), sends_, send.self);
  if (spare_sends_.size() > kSpareBuffers) spare_sends_.pop_back();
}

}  // namespace plait::ucx
