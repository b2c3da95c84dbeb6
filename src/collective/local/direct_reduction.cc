#include "collective/direct_reduction.h"

#include <memory>
#include <vector>

namespace plait {
namespace {

// The input's bytes; for reduce_scatter none unless the parts follow one another.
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

// The elements that lie in whole pages of every buffer. Peers write only to these, since only
// whole pages can be taken away from a peer that has stalled in the middle of a write.
Piece revocable_part(const Reducer& reducer, std::span<const SharedBuffer> buffers) {
  const size_t page = reducer.board.window().page_bytes();
  const size_t total = reducer.whole().size;
  size_t head = 0;
  size_t tail = 0;
  for (const SharedBuffer& buffer : buffers) {
    head = std::max(head, round_up(buffer.offset, page) - buffer.offset);
    tail = std::max(tail, (buffer.offset + total) % page);
  }
  head = round_up(head, reducer.element_bytes);
  tail = round_up(tail, reducer.element_bytes);
  return head + tail < total ? Piece{head, total - head - tail} : Piece{};
}

// Reduces `piece` of the inputs into the same piece of the outputs, on the pool.
void reduce_on_pool(const Reducer& reducer, const std::vector<std::byte*>& inputs,
                    const std::vector<std::byte*>& outputs, Piece piece) {
  constexpr size_t kGrainBytes = 128 << 10;
  reducer.bench.pool.parallel_for(piece.size, kGrainBytes, [&](size_t begin, size_t end) {
    std::vector<void*> pointers;
    pointers.reserve(inputs.size() + outputs.size());
    for (std::byte* input : inputs) pointers.push_back(input + piece.start + begin);
    for (std::byte* output : outputs) pointers.push_back(output + piece.start + begin);
    reducer.reduce(std::span(pointers).first(inputs.size()),
                   std::span(pointers).last(outputs.size()), end - begin);
  });
}

}  // namespace

Loan::Loan(const Reducer& reducer) : reducer_(reducer) {
  const std::span<std::byte> input = input_of(reducer);
  if (!input.empty()) buffer_ = reducer.board.window().locate(input.data(), input.size());
}

Loan::~Loan() {
  if (!buffer_) return;
  reducer_.board.abandon();
  if (!reducer_.scatters && reducer_.gets_result(reducer_.self)) {
    reducer_.board.window().revoke(reducer_.call.data.data, reducer_.whole().size);
  }
}

bool can_reduce_directly(const Reducer& reducer, std::span<const SharedBuffer> buffers) {
  if (!std::ranges::all_of(buffers, [](const SharedBuffer& b) { return static_cast<bool>(b); })) {
    return false;
  }
  return reducer.scatters || revocable_part(reducer, buffers).size != 0;
}

Routine<bool> reduce_directly(const Reducer& reducer, std::span<const SharedBuffer> buffers) {
  Board& board = reducer.board;
  const Call& call = reducer.call;
  const Rank self = reducer.self;
  std::vector<std::shared_ptr<std::byte>> mapped(reducer.size);
  std::vector<std::byte*> inputs(reducer.size);
  std::vector<std::byte*> outputs;
  for (Rank member = 0; member < reducer.size; ++member) {
    if (member != self) {
      mapped[member] = board.window().map(place_in_box(self, member), buffers[member]);
    }
    inputs[member] = member == self ? input_of(reducer).data() : mapped[member].get();
    if (!reducer.scatters && reducer.gets_result(member)) outputs.push_back(inputs[member]);
  }

  Piece own;
  Piece head;
  Piece tail;
  if (reducer.scatters) {
    size_t start = 0;
    for (Rank member = 0; member < self; ++member) start += call.sends[member].count;
    for (std::byte*& input : inputs) input += start * reducer.element_bytes;
    outputs = {call.receives[self].data};
    own = {0, call.receives[self].count * reducer.element_bytes};
  } else {
    const Piece middle = revocable_part(reducer, buffers);
    own = middle.slice(self, reducer.size);
    head = {0, middle.start};
    tail = {middle.start + middle.size, reducer.whole().size - middle.start - middle.size};
  }

  const size_t block_bytes = reducer.bench.tuning.direct_bytes * reducer.bench.pool.size();
  for (size_t block = 0; block * block_bytes < own.size; ++block) {
    if (block > 0) co_await let_others_run();
    reduce_on_pool(reducer, inputs, outputs, own.at(block, block_bytes));
  }

  std::byte* const data = call.data.data;
  const size_t box_bytes = head.size + tail.size;
  copy_bytes(board.outbox(box_bytes), data, head.size);
  copy_bytes(board.outbox(box_bytes) + head.size, data + tail.start, tail.size);
  co_await board.step();
  // Whoever abandons a call has failed the group, and that news ends this wait.
  co_await Until([&board] { return !board.abandoned(); });
  if (reducer.gets_result(self)) {
    reducer.reduce_inboxes(data, data, head.size, box_bytes, [](Rank) { return size_t{0}; });
    reducer.reduce_inboxes(data + tail.start, data + tail.start, tail.size, box_bytes,
                           [&](Rank) { return head.size; });
  }
  co_return true;
}

}  // namespace plait
