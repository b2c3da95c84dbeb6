#pragma once

#include <string>
#include <string_view>

#include "kernels/value_codec.h"

namespace plait {

// A request of the controller or a worker's response, encoded in one block of memory: the kind, a
// text, the values, and then the elements of each array on a 64-byte boundary. Copies share the
// block. It has no lock, since the block does not change once it is filled.
class RpcMessage {
 public:
  // The numbers are part of the wire format.
  enum class Kind : uint8_t {
    // Requests:
    run,         // The text is the instruction's name.
    run_on_all,  // Like `run`, but every worker gets it.
    sync,        // The controller is in cluster_sync().
    stop,        // Ends the worker's serve(), with an error if there is a text.
    // Responses:
    result,
    error,  // The text is the message. The values: the instruction's name, then lost ranks.
    // The requests that replace a worker; see controller/replacement.h.
    ping,     // Only asks for a response.
    prepare,  // Form the next world. The text is a JoinOffer.
    commit,   // Go on in that world. This request alone gets no response.
    cancel,   // Close that world.
  };
  struct Contents {
    Kind kind;
    std::string text;
    Values values;  // Arrays point into the message's block, and keep it alive.

    // Throws Error if the kind is unknown.
    bool is_response() const;
  };

  // Copies the values. Throws ArgumentError for one that cannot be sent to another rank.
  static RpcMessage encode(Kind kind, std::string_view text = {}, const Values& values = {});
  // An uninitialised message for a receiver to fill. Throws Error if there is no memory.
  explicit RpcMessage(size_t size_bytes);

  // Throws Error if the message is malformed.
  Contents decode() const;

  std::span<std::byte> bytes() const { return block_.bytes(); }

 private:
  Buffer block_;
};

}  // namespace plait
