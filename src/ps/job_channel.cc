// The parameter server's sends, receives and waits, on top of a group's point-to-point calls. A
// JobChannel is immutable. The job's failure is kept in the group, and set under the event loop's
// lock, which the methods take themselves.

#include "ps/job_channel.h"

namespace plait::ps {

const Process& process_of(const Group& group, MemberIndex member) {
  return GroupHandle::of(group).channel().messenger().roster()[group.members()[member]];
}

Transfer JobChannel::begin_transfer(Operation operation, const Buffer& buffer, MemberIndex member,
                                    Tag tag) const {
  const Array array(buffer.bytes().data(), buffer.size_bytes(), DataType::uint8);
  Call call = GroupHandle::of(group_).build(operation, {}, [&](CallBuilder& builder) {
    builder.transfer(array, operation == Operation::send);
  });
  call.owners.push_back(buffer.owner());  // Even an empty slice keeps its memory alive.
  return Transfer(core().submitter().submit_transfer(std::move(call), member, tag, std::nullopt,
                                                     CallSubmitter::Waiting::unbounded));
}

Transfer JobChannel::send(const Buffer& buffer, MemberIndex member, Tag tag) const {
  return begin_transfer(Operation::send, buffer, member, tag);
}

Transfer JobChannel::recv(const Buffer& buffer, MemberIndex member, Tag tag) const {
  return begin_transfer(Operation::recv, buffer, member, tag);
}

bool JobChannel::shares_memory_with(MemberIndex member) const {
  return process_of(group_, member).host_id == process_of(group_, group_.rank()).host_id;
}

std::optional<Buffer> JobChannel::map(MemberIndex member, const SharedBuffer& shared,
                                      size_t size_bytes) const {
  Reader::require(shares_memory_with(member));
  const std::shared_ptr<Mapping> mapping = runtime().map(process_of(group_, member), shared);
  if (!mapping) return std::nullopt;
  Reader::require(size_bytes <= mapping->size_bytes() &&
                  shared.offset <= mapping->size_bytes() - size_bytes);
  return Buffer(mapping, {mapping->data() + shared.offset, size_bytes});
}

void JobChannel::await(Seconds timeout, const std::function<bool()>& done,
                       const BlockingWait::Describe& describe) const {
  std::optional<Failure> failure;
  try {
    failure = BlockingWait(loop(), timeout).until(done, describe);
  } catch (...) {
    give_up();
    throw;
  }
  if (failure) fail_and_throw(*failure);
}

void JobChannel::check_interrupt() const {
  try {
    loop().pending().check_interrupt();
  } catch (...) {
    give_up();
    throw;
  }
}

void JobChannel::fail_and_throw(const Failure& failure) const {
  loop().locked_noexcept([&] { core().channel().fail(failure); });
  throw_if_failed();
}

void JobChannel::abort() const noexcept {
  loop().locked_noexcept([&] {
    core().channel().fail({Failure::Kind::cancelled, "the parameter-server job was aborted"});
  });
}

bool JobChannel::has_failed() const noexcept {
  const Loop::Lock access(loop());
  return loop().failed() || core().channel().failure().has_value();
}

void JobChannel::throw_if_failed() const {
  loop().raise_if_failed();
  if (const std::exception_ptr error = group_.error()) std::rethrow_exception(error);
}

}  // namespace plait::ps
