#include "ps/link.h"

#include <algorithm>

#include "base/text.h"
#include "runtime/group_handle.h"

namespace plait::ps {
namespace {

Transfer begin_transfer(const Group& group, Operation operation, const Buffer& buffer, Rank peer,
                        Tag tag) {
  const Array array(buffer.bytes().data(), buffer.size_bytes(), DataType::uint8);
  GroupHandle& handle = GroupHandle::of(group);
  Call call = handle.build(operation, {}, [&](CallBuilder& builder) {
    builder.transfer(array, operation == Operation::send);
  });
  call.owners.push_back(buffer.owner());  // Also of an empty one.
  return Transfer(handle.core().submit_transfer(std::move(call), peer, tag, std::nullopt,
                                                GroupCore::Waiting::unbounded));
}

}  // namespace

const Process& process_of(const Group& group, Rank member) {
  return GroupHandle::of(group).channel().messenger().roster()[group.members()[member]];
}

Reply Reply::of(uint64_t value, const std::optional<Failure>& failure) {
  Reply reply{.value = value};
  if (failure) {
    const std::string_view text = shorten(failure->text, reply.failure_text.size());
    std::ranges::copy(text, reply.failure_text.begin());
    reply.failure_bytes = text.size();
    reply.failure_kind = failure->kind;
  }
  return reply;
}

std::optional<Failure> Reply::failure() const {
  if (failure_bytes == 0) return std::nullopt;
  Reader::require(failure_bytes <= failure_text.size());
  return Failure{failure_kind, {failure_text.data(), failure_bytes}};
}

Link::Link(Group group, std::vector<Rank> server_peers, std::vector<Rank> worker_peers)
    : servers(std::move(server_peers)),
      workers(std::move(worker_peers)),
      group_(std::move(group)) {}

Runtime& Link::runtime() const { return *GroupHandle::of(group_).runtime(); }

Loop& Link::loop() const { return runtime().loop(); }

Trace* Link::trace() const { return &runtime().node().trace(); }

Transfer Link::send(const Buffer& buffer, Rank peer, Tag tag) const {
  return begin_transfer(group_, Operation::send, buffer, peer, tag);
}

Transfer Link::recv(const Buffer& buffer, Rank peer, Tag tag) const {
  return begin_transfer(group_, Operation::recv, buffer, peer, tag);
}

bool Link::is_near(Rank peer) const {
  return process_of(group_, peer).site == process_of(group_, group_.rank()).site;
}

std::optional<Buffer> Link::map(Rank peer, const SharedBuffer& place, size_t size_bytes) const {
  Reader::require(is_near(peer));
  const std::shared_ptr<Mapping> mapping = runtime().map(process_of(group_, peer), place);
  if (!mapping) return std::nullopt;
  Reader::require(size_bytes <= mapping->size_bytes() &&
                  place.offset <= mapping->size_bytes() - size_bytes);
  return Buffer(mapping, {mapping->data() + place.offset, size_bytes});
}

bool Link::wait(Loop::Waiter& waiter, const std::function<bool()>& done, Time deadline) const {
  return waiter.wait(done, deadline, [this] { check_interrupt(); });
}

void Link::await(Seconds timeout, const std::function<bool()>& done,
                 const BlockingWait::Describe& describe) const {
  std::optional<Failure> failure;
  try {
    failure = BlockingWait(loop(), timeout).until(done, describe);
  } catch (...) {
    give_up();
    throw;
  }
  if (!failure) return;
  fail(*failure);
  throw_if_failed();
}

void Link::check_interrupt() const {
  try {
    loop().pending().check_interrupt();
  } catch (...) {
    give_up();
    throw;
  }
}

void Link::fail(const Failure& failure) const noexcept {
  loop().locked_noexcept([&] { GroupHandle::of(group_).core().channel().fail(failure); });
}

void Link::abort() const noexcept {
  loop().locked_noexcept([&] {
    GroupHandle::of(group_).core().channel().fail(
        {Failure::Kind::cancelled, "the parameter-server job was aborted"});
  });
}

void Link::give_up() const noexcept { GroupHandle::of(group_).core().give_up(); }

bool Link::has_failed() const noexcept {
  const Loop::Access access(loop());
  return loop().failed() || GroupHandle::of(group_).channel().failure().has_value();
}

void Link::throw_if_failed() const {
  loop().raise_if_failed();
  if (const std::exception_ptr error = group_.error()) std::rethrow_exception(error);
}

std::vector<Rank> Link::ranks_of(std::span<const Rank> peers) const {
  return GroupHandle::of(group_).channel().ranks_of(peers);
}

}  // namespace plait::ps
