#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/failure.h"
#include "rendezvous/bootstrap_info.h"
#include "rendezvous/bootstrap_waiter.h"

namespace plait {

// A way for rank 0's BootstrapInfo, as text, to reach the other ranks before they can send each
// other messages. Bootstrap picks one, and calls it on the thread that starts the job, without the
// event loop's lock. Calls may block. They wait for other processes through a BootstrapWaiter,
// which must outlive the rendezvous.
//
// Many take a `generation`, since a process may make several contexts (plait::Context) in turn. The
// number is equal on all ranks of one context. It tells that context from the job's earlier
// contexts, and from those of other jobs that use the same rendezvous.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;
  // On rank 0. The info may stop being available when this object is destroyed.
  virtual void publish(const std::string& info) = 0;
  // On the other ranks. Nothing if the info is not there yet; then `detail` says why.
  virtual std::optional<std::string> try_fetch(std::string& detail) = 0;
  // Whether try_fetch() may return what an earlier run has left, and so is worth calling again.
  virtual bool may_be_stale() const { return false; }
};

// For a rendezvous over sockets. The info always fits in a new connection's buffer. A failure
// means that the other rank has gone, and is ignored.
inline void send_info(const AuthenticatedSocket& socket, const std::string& info) {
  Bytes bytes = std::as_bytes(std::span(info));
  std::vector<std::byte> record;
  if (socket.tls) {
    socket.tls->encrypt(bytes, record);
    bytes = record;
  }
  ::send(socket.fd.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

// The other end of send_info(). Nothing if `socket` is empty, or closes before any data.
inline std::optional<std::string> receive_info(BootstrapWaiter& waiter,
                                               const AuthenticatedSocket& socket,
                                               const std::string& detail) {
  if (!socket.fd) return std::nullopt;
  constexpr size_t kLimit = BootstrapInfo::kMaxBytes + TlsSession::kRecordOverheadBytes + 1;
  std::string text = waiter.read(socket.fd.get(), kLimit, detail);
  if (socket.tls) {
    std::vector<std::byte> plaintext;
    try {
      socket.tls->decrypt_all(std::as_bytes(std::span(text)), plaintext);
    } catch (const Error& error) {
      throw Error("cannot start the job: rank 0's ticket: " + Failure::from(error).text);
    }
    text.assign(reinterpret_cast<const char*>(plaintext.data()), plaintext.size());
  }
  return text.empty() ? std::nullopt : std::optional(text);
}

// The key under which rank 0 publishes the info through PMI or PMIx.
inline std::string info_key(uint64_t generation) {
  return str_format("plait-ticket-{}", generation);
}

// PMI is the protocol of MPICH's mpirun and of srun --mpi=pmi2. See pmi.cc.
std::unique_ptr<Rendezvous> pmi_rendezvous(BootstrapWaiter& waiter, const PmiAddress& address,
                                           uint64_t generation);
// For a launcher that puts no size in the environment. Throws Error if it cannot be asked.
Launch ask_pmi_for_launch(BootstrapWaiter& waiter);

// PMIx is the protocol of Open MPI's mpirun and of srun --mpi=pmix. See pmix.cc. It is unavailable
// if its header was missing at build time, or its library is missing now. Then pmix_rendezvous()
// returns null, ask_pmix_for_launch() throws ArgumentError, and pmix_version() returns nothing.
std::unique_ptr<Rendezvous> pmix_rendezvous(BootstrapWaiter& waiter, uint64_t generation);
Launch ask_pmix_for_launch(BootstrapWaiter& waiter);
std::optional<std::string> pmix_version();  // Such as "PMIx 5.0.8".
// What a user can do to make PMIx available, for an error.
const char* pmix_remedy();

}  // namespace plait
