// Forwards Transport's calls to the child transport (shared memory, TCP or UCX) that serves the
// peer. Callers hold the event loop's lock, except for flushed(), which only reads the fixed set of
// children.

#include "transport/router.h"

#include <algorithm>
#include <string_view>

#include "base/text.h"

namespace plait {
namespace {

// The prefix of an address: "tcp:", "ucx:", or empty for shared memory.
std::string_view scheme(std::string_view address) {
  return address.substr(0, address.find(':') + 1);
}

}  // namespace

void Router::add(std::unique_ptr<RemoteTransport> remote) {
  Child& added = children_.at(used_);
  added.transport = std::move(remote);
  added.index = used_++;
}

void Router::set_receiver(Receiver& receiver) {
  for (Child& each : std::span(children_).first(used_)) {
    each.receiver = &receiver;
    each.transport->set_receiver(each);
  }
}

PeerId Router::peer(const std::string& address) {
  for (const Child& each : used()) {
    if (scheme(each.transport->address()) == scheme(address)) {
      return each.outer_id(each.transport->peer(address));
    }
  }
  throw Error("this rank has no transport for the address " + quote(shorten(address, 100)));
}

bool Router::flushed() const {
  return std::ranges::all_of(used(), [](const Child& each) { return each.transport->flushed(); });
}

void Router::close() {
  for (const Child& each : used()) each.transport->close();
}

std::vector<PeerId> Router::to_local_ids(std::span<const PeerId> peers) {
  std::vector<PeerId> ids;
  ids.reserve(peers.size());
  for (const PeerId peer : peers) {
    if (static_cast<uint32_t>(peer) % kMaxChildren != 0) throw Error("hosts share no memory");
    ids.push_back(inner_id(peer));
  }
  return ids;
}

std::unique_ptr<Window> Router::create_window(uint64_t key, std::span<const PeerId> others,
                                              size_t size_bytes) {
  return local().create_window(key, to_local_ids(others), size_bytes);
}

std::unique_ptr<Window> Router::claim_window(uint64_t key, PeerId creator,
                                             std::span<const PeerId> others, size_t size_bytes) {
  return local().claim_window(key, to_local_ids({&creator, 1})[0], to_local_ids(others),
                              size_bytes);
}

}  // namespace plait
