// Reduces straight in the users' arrays, when those of all members of a host lie in shared memory.
// No lock guards the arrays: each member reads and writes only its own slice of them, between two
// steps (barriers among the members; see workspace.h). Pool threads share out that slice.

#include "collective/local/direct_reduction.h"

#include <memory>
#include <vector>

namespace plait {
namespace {

constexpr size_t kGrainBytes = 128 << 10;

// The input's bytes. For reduce_scatter it is empty unless the parts follow one another in memory.
std::span<std::byte> input_of(const Reducer& reducer) {
  const Call& call = reducer.call;
  if (!reducer.scatters) return {call.data.data, reducer.whole().size};
  std::span<std::byte> input;
  for (const Region& part : call.sends) {
    if (part.count == 0) continue;
    if (!input.empty() && part.data != input.data() + input.size()) return {};
    input = {input.empty() ? part.data : input.data(),
             input.size() + part.count * reducer.element_bytes};
  }
  return input;
}

// The range, in bytes, of the elements that lie in whole pages of every buffer. Peers write only to
// these, since only whole pages can be taken away from a peer that has stalled in the middle of a
// write.
Chunk revocable_part(const Reducer& reducer, std::span<const SharedBuffer> buffers) {
  const size_t page = reducer.workspace.window().page_bytes();
  const size_t total = reducer.whole().size;
  size_t head = 0;
  size_t tail = 0;
  for (const SharedBuffer& buffer : buffers) {
    head = std::max(head, round_up(buffer.offset, page) - buffer.offset);
    tail = std::max(tail, (buffer.offset + total) % page);
  }
  head = round_up(head, reducer.element_bytes);
  tail = round_up(tail, reducer.element_bytes);
  return head + tail < total ? Chunk{head, total - head - tail} : Chunk{};
}

}  // namespace

SharedInputGuard::SharedInputGuard(const Reducer& reducer) : reducer_(reducer) {
  const std::span<std::byte> input = input_of(reducer);
  if (!input.empty()) buffer_ = reducer.workspace.window().locate(input.data(), input.size());
}

SharedInputGuard::~SharedInputGuard() {
  if (!buffer_) return;
  reducer_.workspace.abandon();
  if (!reducer_.scatters && reducer_.gets_result(reducer_.self)) {
    reducer_.workspace.window().revoke(reducer_.call.data.data, reducer_.whole().size);
  }
}

bool can_reduce_directly(const Reducer& reducer, std::span<const SharedBuffer> buffers) {
  if (!std::ranges::all_of(buffers, [](const SharedBuffer& b) { return static_cast<bool>(b); })) {
    return false;
  }
  return reducer.scatters || revocable_part(reducer, buffers).size != 0;
}

Coroutine<bool> reduce_directly(const Reducer& reducer, std::span<const SharedBuffer> buffers) {
  Workspace& workspace = reducer.workspace;
  const Call& call = reducer.call;
  const MemberIndex self = reducer.self;
  std::vector<std::shared_ptr<std::byte>> mapped(reducer.size);
  std::vector<const void*> inputs(reducer.size);
  std::vector<void*> outputs;
  for (MemberIndex member = 0; member < reducer.size; ++member) {
    if (member != self) {
      mapped[member] = workspace.window().map(peer_index(self, member), buffers[member]);
    }
    std::byte* const array = member == self ? input_of(reducer).data() : mapped[member].get();
    inputs[member] = array;
    if (!reducer.scatters && reducer.gets_result(member)) outputs.push_back(array);
  }

  // This member reduces `own` for all. The `head` and `tail` lie outside the revocable pages, so
  // each member that gets the result reduces them for itself, through the workspace.
  Chunk own;
  Chunk head;
  Chunk tail;
  if (reducer.scatters) {
    size_t start = 0;
    for (MemberIndex member = 0; member < self; ++member) start += call.sends[member].count;
    for (const void*& input : inputs) {
      input = static_cast<const std::byte*>(input) + start * reducer.element_bytes;
    }
    outputs = {call.receives[self].data};
    own = {0, call.receives[self].count * reducer.element_bytes};
  } else {
    const Chunk middle = revocable_part(reducer, buffers);
    own = middle.slice(self, reducer.size);
    head = {0, middle.start};
    tail = {middle.start + middle.size, reducer.whole().size - middle.start - middle.size};
  }

  const size_t batch_bytes = reducer.context.tuning.direct_bytes * reducer.context.pool.size();
  for (size_t batch = 0; batch * batch_bytes < own.size; ++batch) {
    if (batch > 0) co_await let_others_run();
    reducer.run_kernel_on_pool(inputs, outputs, own.at(batch, batch_bytes), kGrainBytes);
  }

  std::byte* const data = call.data.data;
  const size_t buffer_bytes = head.size + tail.size;
  copy_bytes(workspace.send_buffer(buffer_bytes), data, head.size);
  copy_bytes(workspace.send_buffer(buffer_bytes) + head.size, data + tail.start, tail.size);
  co_await workspace.step();
  // If a peer has cut the call short (abandoned it), what was read may be wrong, so never go on.
  // That peer has failed the group, and the news of that ends this wait.
  co_await Until([&workspace] { return !workspace.abandoned(); });
  if (reducer.gets_result(self)) {
    reducer.reduce_peer_buffers(data, data, head.size, buffer_bytes,
                                [](MemberIndex) { return size_t{0}; });
    reducer.reduce_peer_buffers(data + tail.start, data + tail.start, tail.size, buffer_bytes,
                                [&](MemberIndex) { return head.size; });
  }
  co_return true;
}

}  // namespace plait
