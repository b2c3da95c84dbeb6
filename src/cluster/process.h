#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/ids.h"
#include "base/wire.h"
#include "cluster/protocol.h"
#include "plait/types.h"

namespace plait {

// What a rank says about itself when it applies to join the job. Every rank then keeps all ranks'
// records in its Roster. A plain value, with no lock of its own.
struct Process {
  uint32_t protocol_version = kProtocolVersion;
  ProcessId rank = 0;
  int32_t pid = 0;
  std::string host_name = {};
  int32_t world_size = 1;
  // Its transport's address. Each start of a process has a new one, so a restart can be recognised.
  std::string address = {};
  // Equal on exactly the processes that share memory with this one: those of its host.
  uint64_t host_id = 0;
  bool relayed = false;  // It applied through another rank of its host; see Gateway.
  // Its addresses for other hosts: by TCP, and by UCX. Either may be empty.
  std::string network_address = {};
  std::string fabric_address = {};
  // Equal on processes that run on one kernel, even if they count as different hosts, as in two
  // containers. 0 if it is unknown, and then `host_name` stands in for it.
  uint64_t machine = 0;
  std::vector<uint8_t> core_mask = {};  // One bit for each core on which it may run.
  double cpu_quota = 0;                 // Its CPU time limit, in cores; 0 is no limit.
  bool uses_tls = false;                // PLAIT_TLS

  // If the process has another protocol version, reads only the first four fields. Throws Error if
  // the record is malformed.
  static Process read(Reader& reader);
  void write(Writer& writer) const;

  // Where `other` reaches this process: at `address` from the same host, else by UCX if both have
  // it, else by TCP. Returns a reference to one of the three fields.
  const std::string& address_for(const Process& other) const;

  // "rank 3 (host b, pid 912)".
  std::string describe() const;
};

}  // namespace plait
