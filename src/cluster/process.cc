// Encodes and describes a Process, the record that each rank sends when it applies to join the job.
// A plain value: there is no shared state.

#include "cluster/process.h"

#include "base/text.h"

namespace plait {

Process Process::read(Reader& reader) {
  Process process;
  process.protocol_version = reader.get<uint32_t>();
  process.rank = reader.get<Rank>();
  process.pid = reader.get<int32_t>();
  process.host_name = reader.get_text();
  if (process.protocol_version != kProtocolVersion) return process;
  process.world_size = reader.get<int32_t>();
  process.address = reader.get_text();
  process.host_id = reader.get<uint64_t>();
  process.relayed = reader.get<uint8_t>() != 0;
  process.network_address = reader.get_text();
  process.fabric_address = reader.get_text();
  process.machine = reader.get<uint64_t>();
  process.core_mask = reader.get_list<uint8_t>();
  process.cpu_quota = reader.get<double>();
  process.uses_tls = reader.get<uint8_t>() != 0;
  return process;
}

void Process::write(Writer& writer) const {
  writer.put(protocol_version).put(rank).put(pid).put_text(host_name);
  writer.put(world_size).put_text(address).put(host_id).put(relayed);
  writer.put_text(network_address).put_text(fabric_address);
  writer.put(machine).put_list(core_mask).put(cpu_quota).put(uses_tls);
}

const std::string& Process::address_for(const Process& other) const {
  if (host_id == other.host_id || network_address.empty()) return address;
  return fabric_address.empty() || other.fabric_address.empty() ? network_address : fabric_address;
}

std::string Process::describe() const {
  return str_format("rank {} (host {}, pid {})", rank, host_name, pid);
}

}  // namespace plait
