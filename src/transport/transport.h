#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/wire.h"
#include "transport/window.h"

namespace plait {

// Another process, as this process's transport numbers it. It is not a rank.
enum class PeerId : uint32_t {};

// One message, given in parts that arrive joined.
using ByteSpans = std::span<const Bytes>;

inline size_t total_bytes(ByteSpans message) {
  size_t size_bytes = 0;
  for (const Bytes part : message) size_bytes += part.size();
  return size_bytes;
}

inline std::vector<std::byte> concatenate(ByteSpans message) {
  std::vector<std::byte> copy;
  copy.reserve(total_bytes(message));
  for (const Bytes part : message) copy.insert(copy.end(), part.begin(), part.end());
  return copy;
}

inline constexpr size_t kMaxMessageBytes = 128 << 10;

// When the receiver reads a message. An idle process is one in which no thread waits for Plait.
enum class Urgency : uint8_t {
  lazy,    // Read when the peer next waits for a message.
  urgent,  // Read at once, even by an idle peer.
};

enum class DisconnectCause : uint8_t {
  never_connected,  // The peer, its host or a firewall refused the connection.
  ended,            // The process has ended or closed its transport. Nothing else gives this.
  unreachable,      // Its host is silent, or it sent a malformed message. It may be running.
  reset,            // Its process may have ended, or a firewall may have broken the connection.
};

// The interface for reliable, ordered messages between two processes, and for shared memory between
// the processes of one host. No method blocks, except that close() may wait briefly. The event
// loop's lock guards every implementation: callers hold it, and the Receiver is called with it
// held.
class Transport {
 public:
  class Receiver {
   public:
    virtual ~Receiver() = default;
    // `message` is valid during the call only.
    virtual void on_message(PeerId peer, Bytes message) = 0;
    // The connection has ended or could not be made. This comes after the last message and the last
    // Window from that peer have arrived. `detail` is text for an error, and may be empty.
    virtual void on_lost(PeerId peer, DisconnectCause cause, const std::string& detail) = 0;
  };

  virtual ~Transport() = default;

  // Borrows `receiver`.
  virtual void set_receiver(Receiver& receiver) { receiver_ = &receiver; }

  // What other processes pass to peer() in order to reach this one.
  virtual const std::string& address() const = 0;

  // The id of the process at `address`. The Receiver gets that id too, whichever side connects.
  virtual PeerId peer(const std::string& address) = 0;

  // One side of a pair calls this, and may again after DisconnectCause::never_connected.
  virtual void connect(PeerId peer) = 0;
  virtual bool connected(PeerId peer) const = 0;

  // Copies the message, of at most kMaxMessageBytes, queueing it if need be. Messages to a lost
  // peer are dropped.
  virtual void send(PeerId peer, ByteSpans message, Urgency urgency) = 0;

  // Whether a message of this size would leave at once. Senders of bulk data ask first, which
  // bounds the queue. After a false result, the loop is woken once there is room, for kMessageTopic
  // (a kind of wake-up; see base/doorbell.h).
  virtual bool has_room(PeerId peer, size_t size_bytes) = 0;

  // The shortest round trip seen to that peer, or zero if that is not known.
  virtual Duration round_trip(PeerId /*peer*/) const { return {}; }

  // While `on`, that peer on another host sees the end of this process as DisconnectCause::reset
  // instead of `ended`. Use it while the peer may still miss a message, such as its own eviction,
  // that it must get before it counts this process as dead.
  virtual void end_with_reset(PeerId /*peer*/, bool /*on*/) {}
  // Whether that peer on this host still queues messages for this process, for lack of room.
  virtual bool has_backlog(PeerId /*peer*/) const { return false; }

  // Whether all sent messages would still arrive if this process ended now. Needs no lock.
  virtual bool flushed() const = 0;
  // Ends all connections and frees their resources. Later messages are dropped.
  virtual void close() = 0;

  // Makes a Window: zeroed shared memory that `others`, connected peers of this host, can claim
  // under `key`.
  virtual std::unique_ptr<Window> create_window(uint64_t key, std::span<const PeerId> others,
                                                size_t size_bytes) = 0;
  // Opens the window that `creator` has made under `key`. Null until the window has arrived. Its
  // arrival wakes the loop for kLocalTopic, and precedes any message that `creator` sent later.
  virtual std::unique_ptr<Window> claim_window(uint64_t key, PeerId creator,
                                               std::span<const PeerId> others,
                                               size_t size_bytes) = 0;
  // Drops a window that will never be claimed, whether or not it has arrived.
  virtual void decline_window(uint64_t key) = 0;

 protected:
  Receiver* receiver_ = nullptr;
};

}  // namespace plait
