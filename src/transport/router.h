#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "transport/remote.h"

namespace plait {

// One transport made of shared memory and those between hosts. An address tells which it is for.
class Router final : public Transport {
 public:
  explicit Router(std::unique_ptr<Transport> local) { lanes_[0].transport = std::move(local); }

  // Before set_receiver(). One of each name.
  void add(std::unique_ptr<RemoteTransport> remote);

  void set_receiver(Receiver& receiver) override;
  // That of shared memory.
  const std::string& address() const override { return local().address(); }
  // Throws Error for the address of a transport that was not added.
  PeerId peer(const std::string& address) override;
  void connect(PeerId peer) override { lane(peer).connect(inner(peer)); }
  bool connected(PeerId peer) const override { return lane(peer).connected(inner(peer)); }
  void send(PeerId peer, Pieces message, Urgency urgency) override {
    lane(peer).send(inner(peer), message, urgency);
  }
  bool has_room(PeerId peer, size_t size_bytes) override {
    return lane(peer).has_room(inner(peer), size_bytes);
  }
  void end_with_reset(PeerId peer, bool on) override { lane(peer).end_with_reset(inner(peer), on); }
  bool has_backlog(PeerId peer) const override { return lane(peer).has_backlog(inner(peer)); }
  bool flushed() const override;
  void close() override;
  std::unique_ptr<Window> create_window(uint64_t key, std::span<const PeerId> others,
                                        size_t size_bytes) override;
  std::unique_ptr<Window> claim_window(uint64_t key, PeerId creator, std::span<const PeerId> others,
                                       size_t size_bytes) override;
  void decline_window(uint64_t key) override { local().decline_window(key); }

 private:
  // A PeerId is the lane's own times this, plus the lane's index.
  static constexpr uint32_t kLanes = 4;

  struct Lane final : Receiver {
    PeerId outer(PeerId peer) const { return PeerId{static_cast<uint32_t>(peer) * kLanes + index}; }
    void on_message(PeerId peer, Bytes message) override {
      receiver->on_message(outer(peer), message);
    }
    void on_lost(PeerId peer, Loss loss, const std::string& detail) override {
      receiver->on_lost(outer(peer), loss, detail);
    }

    std::unique_ptr<Transport> transport;
    uint32_t index = 0;
    Receiver* receiver = nullptr;
  };

  Transport& local() const { return *lanes_[0].transport; }
  Transport& lane(PeerId peer) const {
    return *lanes_[static_cast<uint32_t>(peer) % kLanes].transport;
  }
  static PeerId inner(PeerId peer) { return PeerId{static_cast<uint32_t>(peer) / kLanes}; }
  static std::vector<PeerId> neighbours(std::span<const PeerId> peers);
  std::span<const Lane> used() const { return std::span(lanes_).first(used_); }

  std::array<Lane, kLanes> lanes_;
  uint32_t used_ = 1;
};

}  // namespace plait
