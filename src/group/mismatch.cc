#include "collective/disagreement.h"

#include <algorithm>
#include <utility>

#include "base/text.h"

namespace plait {
namespace {

constexpr size_t kMaxRecordBytes = 1 << 20;
// These keep a message short, and each member's memory in proportion to the group's size.
constexpr size_t kListedCalls = 16;
constexpr size_t kListedMisfits = 4;

struct Testimony {
  std::string call;
  std::string site;
  Fingerprint fingerprint;
};

std::vector<Testimony> read_testimonies(const std::vector<std::vector<std::byte>>& records) {
  std::vector<Testimony> testimonies;
  for (const auto& record : records) {
    Reader reader(record);
    testimonies.push_back({reader.get_text(), reader.get_text(), reader.get<Fingerprint>()});
  }
  return testimonies;
}

std::string list_calls(const Channel& channel, const std::vector<Testimony>& testimonies) {
  struct Camp : Testimony {
    std::vector<Rank> ranks;
  };
  std::vector<Camp> camps;
  size_t unlisted = 0;
  for (Rank member = 0; member < channel.size(); ++member) {
    const Testimony& own = testimonies[member];
    // A member that does not know its site is no camp of its own for that.
    auto camp = std::ranges::find_if(camps, [&](const Camp& known) {
      return known.call == own.call &&
             (known.site == own.site || known.site.empty() || own.site.empty());
    });
    if (camp == camps.end()) {
      // Uneven parts give each member a count of its own. A call that differs in more than its
      // count must not be lost among those.
      const bool new_kind =
          std::ranges::find(camps, own.fingerprint, &Camp::fingerprint) == camps.end();
      if (camps.size() >= (new_kind ? 2 : 1) * kListedCalls) {
        ++unlisted;
        continue;
      }
      camp = camps.insert(camp, {own, {}});
    }
    if (camp->site.empty()) camp->site = own.site;
    camp->ranks.push_back(channel.members()[member]);
  }
  std::string text;
  for (const Camp& camp : camps) {
    text += concat("\n  ", describe_ranks(camp.ranks), ": ", camp.call,
                   camp.site.empty() ? "" : " at ", camp.site);
  }
  return unlisted == 0 ? text : concat(text, "\n  other calls on ", unlisted, " more ranks");
}

// The members that send a part of another size than its receiver expects. This is Extent::balance
// with a sum for each sender, so it takes n numbers where all members' counts would take n * n.
Routine<std::vector<Rank>> find_misfit_senders(Workbench& bench, const Channel& channel,
                                               const Call& call, uint32_t sequence) {
  const Rank self = channel.self();
  std::vector<uint64_t> balances(channel.size());
  for (Rank member = 0; member < channel.size(); ++member) {
    balances[self] += hash_part(self, member, call.sends[member].count);
    balances[member] -= hash_part(member, self, call.receives[member].count);
  }
  Call sum(Operation::all_reduce);
  sum.type = DataType::uint64;
  sum.data = {reinterpret_cast<std::byte*>(balances.data()), balances.size()};
  const bool agreed = co_await attempt(bench, sum, sequence);
  Reader::require(agreed);
  std::vector<Rank> senders;
  for (Rank member = 0; member < channel.size(); ++member) {
    if (balances[member] != 0) senders.push_back(member);
  }
  co_return senders;
}

// What this member expects from each of `senders`, and what it sends to all if it is one of them.
Writer counts_concerning(std::span<const Rank> senders, const Call& call, Rank self) {
  std::vector<uint64_t> expected;
  std::vector<uint64_t> sent;
  for (const Rank sender : senders) {
    expected.push_back(call.receives[sender].count);
    if (sender != self) continue;
    for (const Region& part : call.sends) sent.push_back(part.count);
  }
  return Writer().put_list(expected).put_list(sent);
}

// The first few parts whose two ends differ. All members have made the same call with parts.
Routine<std::string> list_misfits(Workbench& bench, const Channel& channel, const Call& call,
                                  uint32_t sequence) {
  std::vector<Rank> senders = co_await find_misfit_senders(bench, channel, call, sequence);
  const size_t other_senders = senders.size() - std::min(senders.size(), kListedMisfits);
  senders.resize(senders.size() - other_senders);
  Writer own = counts_concerning(senders, call, channel.self());
  const auto records = co_await share_records(bench, channel, sequence, std::move(own));

  std::string text;
  size_t misfits = 0;
  for (size_t index = 0; index < senders.size(); ++index) {
    Reader sender(records[senders[index]]);
    sender.get_list<uint64_t>();
    const auto sent = sender.get_list<uint64_t>();
    for (Rank to = 0; to < channel.size(); ++to) {
      const auto expected = Reader(records[to]).get_list<uint64_t>();
      Reader::require(sent.size() == records.size() && expected.size() == senders.size());
      if (sent[to] == expected[index] || ++misfits > kListedMisfits) continue;
      text +=
          concat("\n  rank ", channel.members()[senders[index]], " sends ", sent[to],
                 " elements to rank ", channel.members()[to], ", which expects ", expected[index]);
    }
  }
  if (misfits + other_senders > kListedMisfits) {
    text += concat("\n  and ", other_senders > 0 ? "at least " : "",
                   misfits + other_senders - kListedMisfits, " more such parts");
  }
  co_return text;
}

}  // namespace

Routine<std::vector<std::vector<std::byte>>> share_records(Workbench& bench, const Channel& channel,
                                                           uint32_t sequence, Writer own) {
  Call call(Operation::all_gather);
  const auto sending = [&](Bytes bytes) {
    return std::vector(channel.size(), Region{const_cast<std::byte*>(bytes.data()), bytes.size()});
  };
  const uint64_t own_bytes = own.bytes().size();
  std::vector<uint64_t> sizes(channel.size());
  call.sends = sending(bytes_of(own_bytes));
  for (uint64_t& size : sizes)
    call.receives.push_back({reinterpret_cast<std::byte*>(&size), sizeof(size)});
  const bool agreed = co_await attempt(bench, call, sequence);

  std::vector<std::vector<std::byte>> records(channel.size());
  call.sends = sending(own.bytes());
  for (Rank member = 0; member < channel.size(); ++member) {
    Reader::require(agreed && sizes[member] <= kMaxRecordBytes);
    records[member].resize(sizes[member]);
    call.receives[member] = {records[member].data(), sizes[member]};
  }
  co_await attempt(bench, call, sequence);
  co_return records;
}

Routine<Failure> explain_disagreement(Workbench& bench, const Channel& channel, const Call& call,
                                      uint32_t sequence, std::string subject,
                                      std::string call_site) {
  Writer own;
  const Fingerprint fingerprint = call.fingerprint(0);
  own.put_text(call.describe()).put_text(call_site).put(fingerprint);
  const auto records = co_await share_records(bench, channel, sequence, std::move(own));
  const std::vector<Testimony> testimonies = read_testimonies(records);
  std::string text = concat("ranks disagree on ", subject, " of ", channel.title(),
                            list_calls(channel, testimonies));
  const auto alike = std::ranges::count(testimonies, fingerprint, &Testimony::fingerprint);
  if (alike == channel.size() && has_parts(call.operation) && call.refusal.empty()) {
    text += co_await list_misfits(bench, channel, call, sequence);
  }
  co_return Failure{Failure::Kind::mismatch, std::move(text)};
}

}  // namespace plait
