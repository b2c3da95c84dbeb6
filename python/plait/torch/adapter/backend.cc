// The life cycle of a torch.distributed backend: connecting, subgroups, shrinking, timeouts, errors
// and shutdown. `mutex_` guards `context_` and writes to `group_`, and is released before anything
// waits. Waits also release the GIL, because the callbacks that they may wait for need it.

#include "backend.h"

#include <algorithm>
#include <random>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>

#include "interpreter.h"
#include "rendezvous.h"

namespace plait::adapter {
namespace {

// A random string, different for each process and call.
std::string unique_id() {
  std::random_device random;
  return c10::str(random(), "-", random(), "-", random());
}

// Turns ranks of Plait's world into ranks of `group`, and drops those outside it.
std::vector<Rank> ranks_in(const Group& group, const std::vector<Rank>& world_ranks) {
  const std::vector<Rank>& members = group.members();
  std::vector<Rank> ranks;
  for (const Rank world_rank : world_ranks) {
    const auto found = std::ranges::find(members, world_rank);
    if (found != members.end()) ranks.push_back(found - members.begin());
  }
  return ranks;
}

// Gloo's words, which scripts and PyTorch's tests look for.
std::string monitored_barrier_message(const Group& group, const Error& error, Milliseconds timeout,
                                      bool name_all_ranks) {
  if (group.rank() != 0) {
    return c10::str("Rank ", group.rank(), " successfully reached monitoredBarrier, but received ",
                    "errors while waiting for send/recv from rank 0.");
  }
  std::string prefix;
  if (dynamic_cast<const TimeoutError*>(&error)) {
    prefix = c10::str("Rank 0 timed out in monitoredBarrier after ", timeout.count(), " ms. ");
  }
  std::vector<Rank> missing = ranks_in(group, error.ranks());
  if (missing.empty()) return prefix + "The monitoredBarrier failed.";
  std::ranges::sort(missing);
  if (!name_all_ranks) missing.resize(1);
  return c10::str(prefix, name_all_ranks ? "Ranks " : "Rank ", c10::Join(", ", missing),
                  " failed to pass monitoredBarrier in ", timeout.count(), " ms.");
}

}  // namespace

Backend::Backend(Identity identity, int rank, int size)
    : c10d::Backend(rank, size),
      identity_(std::move(identity)),
      reconfigure_handle_(unique_id()),
      options_(c10::make_intrusive<Options>(identity_.backend_name, identity_.timeout)),
      timeout_(identity_.timeout) {
  options_->global_ranks_in_group = global_ranks();
  init();
}

Backend::~Backend() {
  const WithoutGil unlocked;
  group_.reset();
  context_.reset();
}

const Group& Backend::group() const {
  TORCH_CHECK(group_, "plait: the group has no members until reconfigure() has succeeded");
  return *group_;
}

std::shared_ptr<SharedContext> Backend::context() const {
  const ScopedLock lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, context_, "plait: the group is destroyed or not configured");
  return context_;
}

void Backend::attach(std::shared_ptr<SharedContext> context, Group group) {
  const ScopedLock lock(mutex_);
  context_ = std::move(context);
  group_ = std::move(group);
}

void Backend::connect() {
  const std::shared_ptr<SharedContext> context =
      SharedContext::open(*identity_.store, rank_, size_, timeout_);
  attach(context, context->get().world());
}

void Backend::connect_within(const Group& group) {
  const std::shared_ptr<SharedContext> context = SharedContext::within(group, timeout_);
  attach(context, context->get().world());
}

Backend::Identity Backend::child_identity(const std::vector<Rank>& ranks,
                                          Milliseconds timeout) const {
  Identity child{identity_.backend_name, {}, timeout, identity_.store};
  for (const Rank rank : ranks) {
    TORCH_CHECK(rank >= 0 && rank < size_, "plait: no rank ", rank, " in a group of ", size_);
    const bool listed = rank < std::ssize(global_ranks());
    child.global_ranks.push_back(listed ? global_ranks()[rank] : rank);
  }
  return child;
}

c10::intrusive_ptr<Backend> Backend::subgroup(const std::vector<Rank>& ranks,
                                              const std::string& name, Identity identity) {
  const WithoutGil unlocked;
  std::shared_ptr<SharedContext> shared = context();
  Group formed = translating(identity.timeout, [&] {
    return group().subgroup(ranks, {.name = name, .timeout = identity.timeout});
  });
  auto child = c10::make_intrusive<Backend>(std::move(identity), formed.rank(), formed.size());
  child->attach(std::move(shared), std::move(formed));
  return child;
}

BackendPtr Backend::split(const StorePtr& store, const std::vector<int>& ranks,
                          const OptionsPtr& opts) {
  Identity identity = child_identity(ranks, opts->timeout);
  identity.store = store;
  if (std::ranges::find(ranks, rank_) == ranks.end()) return nullptr;
  return subgroup(ranks, opts->group_name, std::move(identity));
}

BackendPtr Backend::merge(const StorePtr& store, const OptionsPtr& opts, const int& rank,
                          const int& size) {
  auto merged = c10::make_intrusive<Backend>(
      Identity{identity_.backend_name, {}, opts->timeout, store}, rank, size);
  merged->connect();
  return merged;
}

// Group::shrink() ends the pending calls, so SHRINK_ABORT changes nothing.
BackendPtr Backend::shrink(const std::vector<int64_t>& exclude, int /*flags*/,
                           const OptionsPtr& opts) {
  const WithoutGil unlocked;
  std::shared_ptr<SharedContext> shared = context();
  const Milliseconds timeout = opts ? opts->timeout : this->timeout();
  Group survivors = translating(timeout, [&] {
    Group formed = group().shrink({exclude.begin(), exclude.end()},
                                  {.timeout = timeout, .force = force_shrink_});
    formed.set_timeout(timeout);
    return formed;
  });
  Identity identity = child_identity(ranks_in(group(), survivors.members()), timeout);
  if (global_ranks().empty()) identity.global_ranks.clear();  // The default group is renumbered.
  auto child =
      c10::make_intrusive<Backend>(std::move(identity), survivors.rank(), survivors.size());
  child->attach(std::move(shared), std::move(survivors));
  return child;
}

#if PLAIT_TORCH_SINCE(2, 14)
WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions& opts) {
  std::vector<std::string> handles;
  std::visit([&](const auto& given) { handles.assign(given.begin(), given.end()); }, opts.handles);
  if (!std::holds_alternative<std::vector<std::string>>(opts.handles)) std::ranges::sort(handles);
  TORCH_CHECK(std::ranges::count(handles, reconfigure_handle_) == 1,
              "plait: reconfigure() needs this rank's handle exactly once among the handles");
  TORCH_CHECK(std::set(handles.begin(), handles.end()).size() == handles.size(),
              "plait: the handles of reconfigure() must be unique");
  const Rank rank = std::ranges::find(handles, reconfigure_handle_) - handles.begin();

  const StorePtr store =
      c10::make_intrusive<c10d::PrefixStore>(c10::str("reconfigure/", opts.uuid), identity_.store);
  // The new rank 0 claims the uuid against other groups. It may try again after a failure.
  const auto claim = [&] {
    return store->compareSet("claimed", "", reconfigure_handle_) == reconfigure_handle_;
  };
  TORCH_CHECK(!used_uuids_.contains(opts.uuid) && (rank != 0 || claim()), "plait: the uuid ",
              opts.uuid, " was already used; give each reconfigure() a new one");

  close();
  const std::shared_ptr<SharedContext> context =
      SharedContext::open(*store, rank, std::ssize(handles), opts.timeout.value_or(timeout()));
  used_uuids_.insert(opts.uuid);
  attach(context, context->get().world());
  rank_ = rank;
  size_ = std::ssize(handles);
  setTimeout(options_->timeout);
  return barrier({});
}
#endif

Backend::OptionsPtr Backend::options() {
  options_->group_name = getGroupUid();
  return options_;
}

Backend::OptionsPtr Backend::getBackendOptions() {
#if PLAIT_TORCH_SINCE(2, 16)
  return options();
#else
  // A copy, because PyTorch edits what it gets in order to describe a child.
  auto copy = c10::make_intrusive<Options>(identity_.backend_name, options_->timeout);
  copy->group_name = getGroupUid();
  copy->global_ranks_in_group = global_ranks();
  return copy;
#endif
}

void Backend::setTimeout(Milliseconds timeout) {
  if (group_) translating(timeout, [&] { group_->set_timeout(timeout); });
  options_->timeout = timeout;
  timeout_ = timeout;
}

Milliseconds Backend::timeout() {
  const Milliseconds wanted = options_->timeout;
  if (wanted != timeout_.load()) setTimeout(wanted);
  return wanted;
}

c10d::ErrorType Backend::getError() {
  try {
    if (const auto error = group_ ? group_->error() : nullptr) std::rethrow_exception(error);
    return c10d::ErrorType::SUCCESS;
  } catch (const TimeoutError&) {
    return c10d::ErrorType::TIMEOUT;
  } catch (const PeerError&) {
    return c10d::ErrorType::REMOTE_ERROR;
  } catch (const Error&) {
    return c10d::ErrorType::COMM_ERROR;
  }
}

std::set<Rank> Backend::failed_ranks() const {
  const WithoutGil unlocked;
  return translating(timeout_, [&] {
    std::set<Rank> failed;
    for (const Rank rank : group().failed_ranks()) failed.insert(rank);
    for (const Rank rank : ranks_in(group(), async_calls_->late_ranks())) failed.insert(rank);
    return failed;
  });
}

std::vector<Rank> Backend::ranks_in_error() const {
  try {
    if (const std::exception_ptr error = group().error()) std::rethrow_exception(error);
    return {};
  } catch (const Error& error) {
    return ranks_in(group(), error.ranks());
  }
}

void Backend::abort() {
  const WithoutGil unlocked;
  ScopedLock lock(mutex_);
  if (!context_ || context_->in_forked_child()) return;
  const Group current = *group_;
  lock.unlock();
  current.abort();
}

void Backend::shutdown() {
  {
    const WithoutGil unlocked;
    ScopedLock lock(mutex_);
    if (!context_ || context_->in_forked_child()) return;
    lock.unlock();
    translating(timeout_, [&] { async_calls_->drain(); });
  }
  close();
}

void Backend::close() {
  const WithoutGil unlocked;
  ScopedLock lock(mutex_);
  const std::shared_ptr<SharedContext> context = std::exchange(context_, nullptr);
  lock.unlock();
  if (context && !context->in_forked_child()) group_->close();
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  TORCH_CHECK(options.device().is_cpu(), "plait: cannot allocate on ", options.device());
  const DataType type = data_type(c10::typeMetaToScalarType(options.dtype()));
  const Array array = translating(timeout_, [&] { return context()->get().empty({size}, type); });
  return at::from_blob(array.data(), {size}, [owner = array.owner()](void*) {}, options);
}

// As with Gloo, only rank 0 applies the timeout. The others wait longer, to receive its error.
void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool name_all_ranks) {
  const Milliseconds timeout = opts.timeout.count() < 0 ? this->timeout() : opts.timeout;
  const Seconds limit = rank_ == 0 ? std::max<Seconds>(timeout, Milliseconds(1))
                                   : Seconds(timeout) + Seconds(this->timeout());
  const uint64_t cursor = async_calls_->cursor();
  try {
    group().barrier({.timeout = limit});
  } catch (const Error& error) {
    std::rethrow_exception(backend_error(c10::str(
        error.what(), "\n  ", monitored_barrier_message(group(), error, timeout, name_all_ranks))));
  }
  async_calls_->finish_before(cursor);
}

}  // namespace plait::adapter
