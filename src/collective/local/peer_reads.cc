// all_gather and all_to_all on one host, by reading the peers' arrays through the kernel. It takes
// two steps, in each of which all members publish a buffer in shared memory (the workspace) and
// wait for each other. They publish the addresses of the parts that they send in the first, and
// whether their reads worked in the second.
//
// There is no lock. A PeerReads lives in one call's coroutine, and only the thread that is running
// that call uses it and its context. Between members, the steps guard the arrays: a member's call
// does not succeed before the second step, by which all reads have ended.

#include "collective/local/peer_reads.h"

#include <algorithm>

#include "collective/chunk.h"

namespace plait {

PeerReads::PeerReads(CollectiveContext& context, const Call& call)
    : context_(context),
      call_(call),
      buffer_bytes_(context.workspace.size() * sizeof(uint64_t)),
      offered_(!call.sends.empty() && fits(largest_count(call.sends))) {
  if (!offered_) return;
  std::byte* next = context.workspace.send_buffer(buffer_bytes_);
  for (const Region& part : call.sends) {
    const uint64_t address = address_of(part.data);
    std::memcpy(next, &address, sizeof(address));
    next += sizeof(address);
  }
}

PeerReads::~PeerReads() {
  if (offered_) context_.workspace.abandon();
}

bool PeerReads::is_possible() const {
  return context_.may_read_peers &&
         (call_.operation == Operation::all_gather || call_.operation == Operation::all_to_all);
}

bool PeerReads::fits(uint64_t largest) const {
  const size_t part_bytes = largest * size_bytes(call_.type);
  return is_possible() && part_bytes >= context_.tuning.peer_read_bytes &&
         part_bytes < context_.tuning.streaming_bytes / context_.workspace.size();
}

int PeerReads::offers() const {
  if (!is_possible()) return 0;
  int count = 0;
  for (MemberIndex member = 0; member < context_.workspace.size(); ++member) {
    if (fits(context_.workspace.extent(member).count)) ++count;
  }
  return count;
}

Coroutine<bool> PeerReads::read_all() {
  Workspace& workspace = context_.workspace;
  const MemberIndex self = workspace.self();
  const size_t element_bytes = size_bytes(call_.type);
  // The own part goes first, while the input is likeliest to be in this core's cache.
  copy_bytes(call_.receives[self].data, call_.sends[self].data,
             call_.sends[self].count * element_bytes);
  bool read = true;
  // Each member starts at a different peer, so that they do not queue for one process's page
  // tables.
  for (int distance = 1; distance < workspace.size() && read; ++distance) {
    const MemberIndex member = (self + distance) % workspace.size();
    const Region part = call_.receives[member];
    uint64_t address = 0;
    std::memcpy(&address, workspace.peer_buffer(member, buffer_bytes_) + self * sizeof(address),
                sizeof(address));
    read = workspace.window().read(peer_index(self, member), address,
                                   {part.data, part.count * element_bytes});
  }

  *workspace.send_buffer(1) = std::byte{read};
  co_await workspace.step();
  // If a peer has cut the call short (abandoned it), what was read may be wrong, so never go on.
  // That peer has failed the group, and the news of that ends this wait.
  co_await Until([&workspace] { return !workspace.abandoned(); });
  end();
  for (MemberIndex member = 0; member < workspace.size(); ++member) {
    if (*workspace.peer_buffer(member, 1) == std::byte{0}) context_.may_read_peers = false;
  }
  co_return context_.may_read_peers;
}

}  // namespace plait
