#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "base/ids.h"
#include "base/wire.h"

// What `plait status` asks a rank, and what comes back. Plain values. docs/formats.md gives the
// JSON of the answers.

namespace plait {

// An answer fits in one message between ranks.
inline constexpr size_t kMaxStatusAnswerBytes = 120 << 10;

struct StatusQuestion {
  enum class Topic : uint8_t { report, stacks, trace };

  Topic topic = Topic::report;
  // A trace comes in pages, which are numbered from 0. The asker picks a random `token`, and gives
  // it with each page of one trace.
  uint64_t token = 0;
  uint32_t page = 0;

  // Throws Error if the question is malformed.
  static StatusQuestion read(Reader& reader) {
    const StatusQuestion question{reader.get<Topic>(), reader.get<uint64_t>(),
                                  reader.get<uint32_t>()};
    Reader::require(question.topic <= Topic::trace);
    return question;
  }
  void write(Writer& writer) const { writer.put(topic).put(token).put(page); }
};

struct StatusAnswer {
  enum class State : uint8_t { answered, stopped, silent, dead, left, unreachable };

  ProcessId rank;
  State state;
  std::string json = {};  // Empty unless the rank has answered.
};

// Takes this rank's answer to a question, under the event loop's lock.
using StatusReply = std::function<void(std::string json)>;

}  // namespace plait
