#include "collective/benches.h"

#include <algorithm>

#include "collective/pieces.h"

namespace plait {

Benches::Benches(const Services& services, Channel& channel)
    : services_(services),
      channel_(channel),
      hosts_(channel),
      creator_(std::ranges::min(hosts_.neighbours(), {},
                                [&](Rank member) { return channel.members()[member]; })) {
  for (size_t lane = 0; span_hosts() && lane < hierarchies_.size(); ++lane) {
    hierarchies_[lane].emplace(channel, hosts_, static_cast<Lane>(lane), services.tuning);
  }
}

bool Benches::open() {
  services_.loop().assert_held();
  Messenger& messenger = channel_.messenger();
  const auto peer_of = [&](Rank member) { return messenger.peer(channel_.members()[member]); };
  const auto size = static_cast<int>(hosts_.neighbours().size());
  // Beyond two members a slot is shared out; each share needs room for a few cuts.
  const size_t slot_bytes =
      std::max(services_.tuning.slot_bytes * (size > 2 ? 2 : 1), 2 * kCutBytes * size);
  const size_t board_bytes = Board::size_bytes(size, slot_bytes);
  const size_t window_bytes = benches_.size() * board_bytes;
  std::vector<PeerId> others;
  for (const Rank member : hosts_.neighbours()) {
    if (member != channel_.self()) others.push_back(peer_of(member));
  }
  const auto key = static_cast<uint64_t>(channel_.id());
  window_ = creator_ == channel_.self()
                ? messenger.transport().create_window(key, others, window_bytes)
                : messenger.transport().claim_window(key, peer_of(creator_), others, window_bytes);
  if (!window_) {
    if (channel_.departure(creator_) != nullptr) {
      channel_.fail(channel_.blame("forming " + channel_.title(), std::array{creator_}));
    }
    return false;
  }
  for (size_t lane = 0; lane < benches_.size(); ++lane) {
    const Board board(*window_, window_->data() + lane * board_bytes,
                      hosts_.seat_of(channel_.self()), size, slot_bytes);
    benches_[lane].emplace(board, services_.pool, services_.tuning);
    if (span_hosts()) benches_[lane]->hierarchy = &*hierarchies_[lane];
  }
  return true;
}

void Benches::on_message(Rank member, MessageKind kind, Reader& body) {
  const auto lane = static_cast<size_t>(body.get<Lane>());
  Reader::require(lane < hierarchies_.size() && span_hosts());
  hierarchies_[lane]->on_message(member, kind, body,
                                 benches_[lane] ? &benches_[lane]->board : nullptr);
}

void Benches::tick() {
  services_.loop().assert_held();
  for (size_t lane = 0; span_hosts() && lane < benches_.size(); ++lane) {
    hierarchies_[lane]->tick(benches_[lane]->board);
  }
}

void Benches::decline() {
  if (window_ || creator_ == channel_.self()) return;
  channel_.messenger().transport().decline_window(static_cast<uint64_t>(channel_.id()));
}

void Benches::release() {
  window_.reset();
  for (auto& hierarchy : hierarchies_) hierarchy.reset();
}

}  // namespace plait
