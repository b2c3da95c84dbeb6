#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/wire.h"
#include "transport/window.h"

namespace plait {

// Another process, as this process's transport numbers it.
enum class PeerId : uint32_t {};

// A message, in pieces that are sent as one.
using Pieces = std::span<const Bytes>;

inline size_t total_bytes(Pieces message) {
  size_t size_bytes = 0;
  for (const Bytes piece : message) size_bytes += piece.size();
  return size_bytes;
}

inline constexpr size_t kMaxMessageBytes = 128 << 10;

enum class Urgency : uint8_t {
  lazy,    // Read when the peer next waits for a message.
  urgent,  // Read at once, even by an idle peer.
};

enum class Loss : uint8_t {
  never_connected,  // It was refused: by its host, or by a firewall.
  ended,            // The process has ended or closed its transport. Nothing else may cause this.
  unreachable,      // It may still be running.
  reset,            // Its process may have ended, or a firewall may have broken the connection.
};

// Reliable, ordered messages between two processes, and shared memory between those of one host.
// Never blocks. Everything here runs under the loop's lock.
class Transport {
 public:
  class Receiver {
   public:
    virtual ~Receiver() = default;
    // `message` is valid during the call only.
    virtual void on_message(PeerId peer, Bytes message) = 0;
    // Comes after the peer's last message and window.
    virtual void on_lost(PeerId peer, Loss loss, const std::string& detail) = 0;
  };

  virtual ~Transport() = default;

  virtual void set_receiver(Receiver& receiver) = 0;

  virtual const std::string& address() const = 0;

  // The one id of the process at `address`, whichever side connects.
  virtual PeerId peer(const std::string& address) = 0;

  // One side of a pair calls this. It may again after Loss::never_connected.
  virtual void connect(PeerId peer) = 0;
  virtual bool connected(PeerId peer) const = 0;

  // Copies the message, queueing it if need be. Messages to a lost peer are dropped.
  virtual void send(PeerId peer, Pieces message, Urgency urgency) = 0;

  // Whether a message of this size would leave at once. Bulk senders ask first, which bounds the
  // queue. After a no, room is announced under kMessageTopic.
  virtual bool has_room(PeerId peer, size_t size_bytes) = 0;

  // While `on`, that peer of another host gets Loss::reset for the end of this process. For a peer
  // that must not count this process as dead without having had all its messages.
  virtual void end_with_reset(PeerId /*peer*/, bool /*on*/) {}
  // Whether that peer of this host has queued messages for this process, for want of room.
  virtual bool has_backlog(PeerId /*peer*/) const { return false; }

  // Whether all sent messages would survive the end of this process. Needs no lock.
  virtual bool flushed() const = 0;
  // Ends all connections and gives back what they took. Later messages are dropped.
  virtual void close() = 0;

  // Makes zeroed memory that `others`, connected peers of this host, can claim under `key`.
  virtual std::unique_ptr<Window> create_window(uint64_t key, std::span<const PeerId> others,
                                                size_t size_bytes) = 0;
  // Null until it has arrived, which is announced under kLocalTopic and comes before anything that
  // `creator` sent later.
  virtual std::unique_ptr<Window> claim_window(uint64_t key, PeerId creator,
                                               std::span<const PeerId> others,
                                               size_t size_bytes) = 0;
  // Drops a window that will never be claimed, whether or not it has arrived.
  virtual void decline_window(uint64_t key) = 0;
};

}  // namespace plait
