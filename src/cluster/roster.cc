// Looks up the job's processes and their departures (exits, deaths and lost contact), and words
// both for error messages. Callers hold the event loop's lock, which guards the departures and the
// goodbyes; the rest does not change after set().

#include "cluster/roster.h"

#include <array>

#include "base/text.h"

namespace plait {

void Roster::set(std::vector<Process> processes, Transport& transport) {
  std::vector<PeerId> peers(processes.size());  // First, since an address may be malformed.
  std::ranges::transform(processes, peers.begin(), [&](const Process& process) {
    return transport.peer(process.address_for(processes[self_]));
  });
  peers_ = std::move(peers);
  processes_ = std::move(processes);
  topology_ = Topology::of_job(processes_, self_);
  said_goodbye_.resize(size());
  ranks_.resize(static_cast<size_t>(std::ranges::max(peers_)) + 1);
  for (ProcessId rank = 0; rank < size(); ++rank) ranks_[static_cast<size_t>(peer(rank))] = rank;
  std::erase_if(departures_, [&](const auto& departed) { return !rank_of(departed.first); });
}

std::vector<Rank> Roster::ranks() const {
  std::vector<Rank> ranks(size());
  std::ranges::transform(processes_, ranks.begin(), &Process::rank);
  return ranks;
}

std::optional<ProcessId> Roster::rank_of(PeerId peer) const {
  const auto index = static_cast<size_t>(peer);
  return index < ranks_.size() ? ranks_[index] : std::nullopt;
}

void Roster::require_ranks(const std::vector<Rank>& ranks) const {
  for (const Rank rank : ranks) Reader::require(rank >= 0 && rank < size());
}

const Departure* Roster::departure(ProcessId rank) const {
  if (departures_.empty()) return nullptr;
  const auto found = departures_.find(peer(rank));
  return found == departures_.end() ? nullptr : &found->second;
}

bool Roster::is_unreachable(ProcessId rank) const {
  return has_departed(rank) && departure(rank)->kind == Departure::Kind::unreachable;
}

bool Roster::has_losses() const {
  return std::ranges::any_of(departures_, [](const auto& gone) { return !gone.second.intended(); });
}

std::string Roster::describe(ProcessId rank, const Departure& departure) const {
  constexpr std::array kVerbs = {" died", " left the job", " left the group", " is unreachable"};
  return processes_[rank].describe() + kVerbs[static_cast<size_t>(departure.kind)] +
         (departure.detail.empty() ? "" : str_format(" ({})", departure.detail));
}

std::string Roster::describe(std::span<const Rank> ranks) const {
  constexpr size_t kInFull = 8;
  std::string text;
  for (const ProcessId rank : ranks.first(std::min(ranks.size(), kInFull))) {
    text += (text.empty() ? "" : ", ") + processes_[rank].describe();
  }
  if (ranks.size() > kInFull) text += " and " + describe_ranks(ranks.subspan(kInFull));
  return text;
}

}  // namespace plait
