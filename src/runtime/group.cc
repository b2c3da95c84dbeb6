// The public Group: each method checks its arguments and passes the call to the GroupHandle that
// all copies of the Group share. A Group holds only that pointer. The event loop's lock guards the
// group's state behind it, and is taken here or in the handle. growth.cc has the calls that replace
// a group.

#include "plait/group.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "runtime/group_handle.h"

namespace plait {
namespace {

Work transfer(GroupHandle& handle, Operation operation, const Array& data, Rank peer, int64_t tag,
              const CallOptions& options) {
  const bool sending = operation == Operation::send;
  Call call = handle.build(operation, options, [&](CallBuilder& builder) {
    if (!options.key.empty()) throw ArgumentError("key is for collectives; use tag");
    if (sending || peer != kAnySource) builder.check_rank("peer", peer);
    builder.transfer(data, sending);
  });
  return handle.transfer(std::move(call), peer, tag, options);
}

}  // namespace

Group::Group(std::shared_ptr<GroupHandle> handle) : handle_(std::move(handle)) {}

// A redirection changes none of these four.
Rank Group::rank() const { return handle_->channel().self(); }
int Group::size() const { return handle_->channel().size(); }
const std::string& Group::name() const { return handle_->channel().name(); }
const std::vector<Rank>& Group::members() const { return handle_->channel().members(); }

Seconds Group::timeout() const { return handle_->current()->core().timeout(); }
uint64_t Group::sequence_number() const { return handle_->current()->sequence_number(); }
uint64_t Group::key_resolutions() const {
  return handle_->current()->core().calls().keyed.resolutions();
}
std::exception_ptr Group::error() const { return handle_->current()->core().error(); }

std::vector<Rank> Group::failed_ranks() const {
  const auto handle = GroupHandle::hold(*this);
  const Loop::Lock access(handle->own_loop());
  return handle->channel().failed_members();
}

void Group::set_timeout(Seconds timeout) const {
  require_timeout(timeout);
  handle_->current()->core().set_timeout(timeout);
}

Work Group::barrier(const CallOptions& options) const {
  return handle_->current()->collective(Operation::barrier, options, [](CallBuilder&) {});
}

Work Group::all_reduce(const Array& data, Reduction reduction, const CallOptions& options) const {
  return handle_->current()->collective(
      Operation::all_reduce, options, [&](CallBuilder& call) { call.all_reduce(data, reduction); });
}

Work Group::reduce(const Array& data, Rank root, Reduction reduction,
                   const CallOptions& options) const {
  return handle_->current()->collective(
      Operation::reduce, options, [&](CallBuilder& call) { call.reduce(data, root, reduction); });
}

Work Group::broadcast(const Array& data, Rank root, const CallOptions& options) const {
  return handle_->current()->collective(Operation::broadcast, options,
                                        [&](CallBuilder& call) { call.broadcast(data, root); });
}

Work Group::keyed_broadcast(const std::optional<Array>& data, bool is_source,
                            const CallOptions& options) const {
  const auto fill = [&](CallBuilder& call) {
    if (options.key.empty()) throw ArgumentError("is_source needs a key");
    if (is_source && !data) throw ArgumentError("the source must pass data");
    if (data) call.transfer(*data, is_source);
  };
  const auto handle = GroupHandle::hold(*this);
  if (options.key.empty()) return handle->collective(Operation::broadcast, options, fill);

  using Role = KeyedRequest::Role;
  KeyedRequest request(handle->build(Operation::broadcast, options, fill), options.key);
  if (request.call.refusal.empty()) {
    request.role = !data ? Role::receiver_without_array : is_source ? Role::source : Role::receiver;
    if (data && is_source) request.shape = data->shape();
  }
  return handle->keyed(std::move(request), options);
}

Work Group::all_gather(const Parts& output, const Array& input, const CallOptions& options) const {
  return handle_->current()->collective(Operation::all_gather, options,
                                        [&](CallBuilder& call) { call.all_gather(output, input); });
}

Work Group::gather(const Parts& output, const Array& input, Rank root,
                   const CallOptions& options) const {
  return handle_->current()->collective(
      Operation::gather, options, [&](CallBuilder& call) { call.gather(output, input, root); });
}

Work Group::scatter(const Array& output, const Parts& input, Rank root,
                    const CallOptions& options) const {
  return handle_->current()->collective(
      Operation::scatter, options, [&](CallBuilder& call) { call.scatter(output, input, root); });
}

Work Group::reduce_scatter(const Array& output, const Parts& input, Reduction reduction,
                           const CallOptions& options) const {
  return handle_->current()->collective(Operation::reduce_scatter, options, [&](CallBuilder& call) {
    call.reduce_scatter(output, input, reduction);
  });
}

Work Group::all_to_all(const Parts& output, const Parts& input, const CallOptions& options) const {
  return handle_->current()->collective(Operation::all_to_all, options,
                                        [&](CallBuilder& call) { call.all_to_all(output, input); });
}

Work Group::send(const Array& data, Rank peer, int64_t tag, const CallOptions& options) const {
  return transfer(*handle_->current(), Operation::send, data, peer, tag, options);
}

Work Group::recv(const Array& data, Rank peer, int64_t tag, const CallOptions& options) const {
  return transfer(*handle_->current(), Operation::recv, data, peer, tag, options);
}

Group Group::subgroup(const std::vector<Rank>& ranks, const GroupOptions& options) const {
  check_group_options(options);
  if (!check_members(*this, "subgroup: ranks", ranks)) {
    throw ArgumentError(str_format(
        "subgroup: ranks does not hold this rank, {}; only its members call it", rank()));
  }
  const auto handle = GroupHandle::hold(*this);
  const Channel& parent = handle->channel();
  return GroupHandle::form(handle->context(), {parent.id(), options.name, parent.ranks_of(ranks)},
                           options.timeout.value_or(timeout()), &parent);
}

std::optional<Group> Group::split(std::optional<int64_t> color, int64_t order,
                                  const GroupOptions& options) const {
  enum Field : uint8_t { kHasColor, kColor, kOrder, kFields };
  const std::array<int64_t, kFields> own = {color.has_value(), color.value_or(0), order};
  std::vector<int64_t> all(size() * own.size());
  handle_->current()->collective(Operation::split, {.timeout = options.timeout},
                                 [&](CallBuilder& call) {
                                   check_group_options(options);
                                   call.all_gather(all, own);
                                 });
  if (!color) return std::nullopt;

  const auto field = [&](Rank member, Field which) { return all[member * own.size() + which]; };
  std::vector<Rank> ranks;
  for (Rank member = 0; member < size(); ++member) {
    if (field(member, kHasColor) != 0 && field(member, kColor) == *color) ranks.push_back(member);
  }
  std::ranges::stable_sort(ranks, {}, [&](Rank member) { return field(member, kOrder); });
  return subgroup(ranks, options);
}

void Group::abort() const {
  const auto handle = GroupHandle::hold(*this);
  handle->own_loop().locked_noexcept([&] {
    Channel& channel = handle->core().channel();
    const Failure aborted{Failure::Kind::cancelled, channel.title() + " was aborted"};
    channel.fail(aborted);
    GroupResolver::of(channel.messenger()).cancel_subgroups(channel.id(), aborted);
  });
}

void Group::close() const {
  const auto handle = GroupHandle::hold(*this);
  handle->close(/*with_context=*/false);
  handle->set_grown_world(std::nullopt);
}

}  // namespace plait
