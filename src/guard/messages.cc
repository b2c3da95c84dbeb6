// Encodes and decodes the guard's messages. No state.

#include "guard/messages.h"

#include <algorithm>

namespace plait::guard {
namespace {

// These limits make a message fit in kMaxMessageBytes.
constexpr size_t kMaxTextBytes = 1000;
constexpr size_t kMaxListedParts = 4096;
constexpr size_t kMaxListedRanks = 24 << 10;

// Far from overflow in sums and differences.
bool is_plausible(Time time) {
  return std::chrono::abs(std::chrono::floor<std::chrono::hours>(time.time_since_epoch())) <
         std::chrono::years(30);
}

}  // namespace

void send(Messenger& messenger, ProcessId to, Subject subject, const Writer& body) {
  if (messenger.roster().has_departed(to)) return;
  messenger.send(to, kGuardGroup, MessageKind::guard, Urgency::urgent, bytes_of(subject),
                 body.bytes());
}

Declaration Declaration::read(Reader& reader, const Roster& roster) {
  Declaration declaration{reader.get<uint64_t>(), reader.get<uint64_t>(), reader.get_text(),
                          reader.get_list<Rank>()};
  roster.require_ranks(declaration.members);
  Reader::require(declaration.made < INT64_MAX / 2);
  return declaration;
}

void Declaration::write(Writer& writer) const {
  writer.put(id).put(made).put_text(shorten(name, kMaxTextBytes)).put_list(members);
}

Batch Batch::read(Reader& reader) {
  Batch batch{reader.get<Time>(), reader.get_list<Event>(), reader.get_list<WaitState>(),
              reader.get<uint8_t>() != 0};
  Reader::require(is_plausible(batch.sent));
  for (const Event& event : batch.events) {
    Reader::require(event.kind <= Event::Kind::lost_track && event.operation <= Operation::recv &&
                    event.needs <= Needs::all && is_plausible(event.time));
  }
  for (const WaitState& wait : batch.waits) {
    Reader::require(wait.id != 0 && wait.kind <= WaitState::Kind::launch &&
                    wait.operation <= Operation::recv);
  }
  return batch;
}

void Batch::write(Writer& writer) const {
  writer.put(sent).put_list(events).put_list(waits).put(static_cast<uint8_t>(device_stuck));
}

Progress Progress::read(Reader& reader, const Roster& roster) {
  Progress progress{reader.get<uint64_t>(), reader.get_list<uint64_t>(), {}};
  while (!reader.rest().empty()) {
    progress.stalls.push_back({reader.get<uint64_t>(), reader.get<uint64_t>(),
                               reader.get_list<Rank>(), reader.get<uint8_t>() != 0,
                               reader.get<uint8_t>() != 0});
    roster.require_ranks(progress.stalls.back().missing);
  }
  return progress;
}

void Progress::write(Writer& writer) const {
  writer.put(settled).put_list(passed);
  for (Stall stall : stalls) {
    stall.missing.resize(std::min(stall.missing.size(), kMaxListedRanks / stalls.size()));
    writer.put(stall.wait).put(stall.call).put_list(stall.missing);
    writer.put(static_cast<uint8_t>(stall.warns)).put(static_cast<uint8_t>(stall.in_cycle));
  }
}

Description Description::read(Reader& reader) {
  return {reader.get<uint64_t>(),    reader.get_text(),          reader.get_text(),
          reader.get_text(),         reader.get<uint64_t>(),     reader.get<uint64_t>(),
          reader.get<uint64_t>(),    reader.get<uint8_t>() != 0, reader.get_list<int64_t>(),
          reader.get_list<int64_t>()};
}

void Description::write(Writer& writer) const {
  writer.put(call);
  for (const std::string* each : {&text, &place, &previous}) {
    writer.put_text(shorten(*each, kMaxTextBytes));
  }
  writer.put(shape).put(identity).put(successor).put(static_cast<uint8_t>(is_usual));
  for (const std::vector<int64_t>* parts : {&sends, &receives}) {
    writer.put_list(parts->size() <= kMaxListedParts ? *parts : std::vector<int64_t>());
  }
}

}  // namespace plait::guard
