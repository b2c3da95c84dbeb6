#pragma once

// A transport for tests that play a rank's peers by hand. Only the test's thread uses it.

#include <set>
#include <string>
#include <vector>

#include "cluster/messenger.h"

namespace plait::fake {

struct SentMessage {
  Rank to;
  Envelope envelope;
  std::vector<std::byte> body;

  Reader reader() const { return Reader(body); }
};

// Records what it is asked to do. A peer's address is its PeerId in decimal.
class FakeTransport final : public Transport {
 public:
  Receiver* receiver = nullptr;
  std::vector<SentMessage> sent;
  std::vector<Rank> dialled;
  std::set<Rank> connected_peers;
  std::set<Rank> reset_at_end;
  bool backlog = false;
  bool room = true;
  Duration path_round_trip = {};

  void set_receiver(Receiver& to) override { receiver = &to; }
  const std::string& address() const override { return address_; }
  PeerId peer(const std::string& address) override { return PeerId(std::stoi(address)); }
  void connect(PeerId peer) override { dialled.push_back(Rank(peer)); }
  bool connected(PeerId peer) const override { return connected_peers.contains(Rank(peer)); }
  void send(PeerId peer, ByteSpans message, Urgency /*urgency*/) override {
    const std::vector<std::byte> bytes = concatenate(message);
    Reader reader(bytes);
    const auto envelope = reader.get<Envelope>();
    sent.push_back({Rank(peer), envelope, {reader.rest().begin(), reader.rest().end()}});
  }
  bool has_room(PeerId /*peer*/, size_t /*size_bytes*/) override { return room; }
  Duration round_trip(PeerId /*peer*/) const override { return path_round_trip; }
  void end_with_reset(PeerId peer, bool on) override {
    reset_at_end.erase(Rank(peer));
    if (on) reset_at_end.insert(Rank(peer));
  }
  bool has_backlog(PeerId /*peer*/) const override { return backlog; }
  bool flushed() const override { return true; }
  void close() override {}
  std::unique_ptr<Window> create_window(uint64_t /*key*/, std::span<const PeerId> /*others*/,
                                        size_t /*size_bytes*/) override {
    return nullptr;
  }
  std::unique_ptr<Window> claim_window(uint64_t /*key*/, PeerId /*creator*/,
                                       std::span<const PeerId> /*others*/,
                                       size_t /*size_bytes*/) override {
    return nullptr;
  }
  void decline_window(uint64_t /*key*/) override {}

 private:
  std::string address_;
};

}  // namespace plait::fake
