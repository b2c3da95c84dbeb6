#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "transport/remote_transport.h"

namespace plait {

// Presents several child transports as one: shared memory, and those between hosts. The prefix of
// an address selects the child, and each PeerId records its child. Callers hold the event loop's
// lock. The set of children is fixed from set_receiver() on.
class Router final : public Transport {
 public:
  explicit Router(std::unique_ptr<Transport> local) { children_[0].transport = std::move(local); }

  // Call before set_receiver(), and at most once for each address prefix.
  void add(std::unique_ptr<RemoteTransport> remote);

  void set_receiver(Receiver& receiver) override;
  // The address of the shared-memory transport.
  const std::string& address() const override { return local().address(); }
  // Throws Error for the address of a transport that was not added.
  PeerId peer(const std::string& address) override;
  void connect(PeerId peer) override { transport_of(peer).connect(inner_id(peer)); }
  bool connected(PeerId peer) const override {
    return transport_of(peer).connected(inner_id(peer));
  }
  void send(PeerId peer, ByteSpans message, Urgency urgency) override {
    transport_of(peer).send(inner_id(peer), message, urgency);
  }
  bool has_room(PeerId peer, size_t size_bytes) override {
    return transport_of(peer).has_room(inner_id(peer), size_bytes);
  }
  Duration round_trip(PeerId peer) const override {
    return transport_of(peer).round_trip(inner_id(peer));
  }
  void end_with_reset(PeerId peer, bool on) override {
    transport_of(peer).end_with_reset(inner_id(peer), on);
  }
  bool has_backlog(PeerId peer) const override {
    return transport_of(peer).has_backlog(inner_id(peer));
  }
  bool flushed() const override;
  void close() override;
  std::unique_ptr<Window> create_window(uint64_t key, std::span<const PeerId> others,
                                        size_t size_bytes) override;
  std::unique_ptr<Window> claim_window(uint64_t key, PeerId creator, std::span<const PeerId> others,
                                       size_t size_bytes) override;
  void decline_window(uint64_t key) override { local().decline_window(key); }

 private:
  // The router's (outer) PeerId is the child's own (inner) one times this, plus the child's index.
  static constexpr uint32_t kMaxChildren = 4;

  // Passes a child's events on to the router's receiver, with outer ids.
  struct Child final : Receiver {
    PeerId outer_id(PeerId peer) const {
      return PeerId{static_cast<uint32_t>(peer) * kMaxChildren + index};
    }
    void on_message(PeerId peer, Bytes message) override {
      receiver->on_message(outer_id(peer), message);
    }
    void on_lost(PeerId peer, DisconnectCause cause, const std::string& detail) override {
      receiver->on_lost(outer_id(peer), cause, detail);
    }

    std::unique_ptr<Transport> transport;
    uint32_t index = 0;
    Receiver* receiver = nullptr;
  };

  Transport& local() const { return *children_[0].transport; }
  Transport& transport_of(PeerId peer) const {
    return *children_[static_cast<uint32_t>(peer) % kMaxChildren].transport;
  }
  static PeerId inner_id(PeerId peer) { return PeerId{static_cast<uint32_t>(peer) / kMaxChildren}; }
  // The inner ids. Throws Error for a peer on another host.
  static std::vector<PeerId> to_local_ids(std::span<const PeerId> peers);
  std::span<const Child> used() const { return std::span(children_).first(used_); }

  std::array<Child, kMaxChildren> children_;  // The first is shared memory.
  uint32_t used_ = 1;
};

}  // namespace plait
