// Builds the MismatchError of a collective on which the members disagree. They exchange
// descriptions of their calls, with further collectives, so that all get the same text. If only the
// sizes of parts (what one member sends to another) differ, they also find out which. All state is
// in the coroutines, which belong to whoever runs the call.

#include "group/mismatch.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/hash.h"
#include "base/pending_operations.h"
#include "base/text.h"
#include "base/variants.h"
#include "collective/call_summary.h"
#include "group/call_site.h"
#include "group/mismatched_parts.h"

namespace plait {
namespace {

constexpr size_t kMaxRecordBytes = 1 << 20;

// What one member called.
struct CallRecord {
  std::string call;
  std::string call_site;  // File and line. Empty if the member does not know them.
  Fingerprint fingerprint;
  Extent sizes;
  bool compares_site;
};

std::vector<CallRecord> read_call_records(const SharedRecords& records) {
  std::vector<CallRecord> calls;
  for (const auto& record : records) {
    Reader reader(record);
    calls.push_back({reader.get_text(), reader.get_text(), reader.get<Fingerprint>(),
                     reader.get<Extent>(), reader.get<uint8_t>() != 0});
  }
  return calls;
}

// Whether the calls fit each other, wherever they were made.
bool calls_agree(const std::vector<CallRecord>& calls) {
  CallSummary all = CallSummary::of(calls[0].fingerprint, calls[0].sizes);
  for (const CallRecord& record : std::span(calls).subspan(1)) {
    all.add(CallSummary::of(record.fingerprint, record.sizes));
  }
  return all.agreed();
}

// Among the members that compare their call sites.
bool sites_differ(const std::vector<CallRecord>& calls) {
  const auto first = std::ranges::find_if(calls, &CallRecord::compares_site);
  const auto differs = [&](const CallRecord& record) {
    return record.compares_site &&
           without_folders(record.call_site) != without_folders(first->call_site);
  };
  return std::ranges::any_of(calls, differs);
}

std::string list_calls(const Channel& channel, const std::vector<CallRecord>& calls,
                       bool only_lines) {
  // A member that does not know its call site is listed with the first that made the same call,
  // unless the lines are the point.
  std::unordered_map<std::string_view, std::string_view> first_call_sites;
  for (const CallRecord& record : calls) {
    if (only_lines || record.call_site.empty()) continue;
    first_call_sites.try_emplace(record.call, record.call_site);
  }
  Variants variants;
  for (MemberIndex member = 0; member < channel.size(); ++member) {
    const auto& [call, own_call_site, fingerprint, sizes, compares_site] = calls[member];
    const std::string_view call_site =
        own_call_site.empty() ? first_call_sites[call] : own_call_site;
    // Uneven parts give each member its own count, and so its own text, but the same fingerprint
    // (operation, type, root and so on, without sizes). With the fingerprint as the category, a
    // call that really differs is listed even among many such texts.
    variants.add(channel.members()[member], with_call_site(call, call_site),
                 hash_text({reinterpret_cast<const char*>(&fingerprint), sizeof(fingerprint)}));
  }
  return variants.describe("calls");
}

// The members that send a part of another size than its receiver expects. For each sender, the
// hashes of the sizes sent minus those of the sizes expected sum to zero unless one differs. So n
// members exchange n sums, instead of n * n counts.
Coroutine<std::vector<Rank>> find_mismatched_senders(CollectiveContext& context,
                                                     const Channel& channel, const Call& call,
                                                     uint32_t sequence) {
  const MemberIndex self = channel.self();
  std::vector<uint64_t> balances(channel.size());
  for (MemberIndex member = 0; member < channel.size(); ++member) {
    balances[self] += hash_part(self, member, call.sends[member].count);
    balances[member] -= hash_part(member, self, call.receives[member].count);
  }
  Call sum(Operation::all_reduce);
  sum.type = DataType::uint64;
  sum.data = {reinterpret_cast<std::byte*>(balances.data()), balances.size()};
  const bool agreed = co_await attempt(context, sum, sequence);
  Reader::require(agreed);
  std::vector<Rank> senders;
  for (MemberIndex member = 0; member < channel.size(); ++member) {
    if (balances[member] != 0) senders.push_back(member);
  }
  co_return senders;
}

// What this member expects from each of `senders`, and, if it is one of them, what it sends to each
// member. Both are lists of element counts.
Writer counts_concerning(std::span<const Rank> senders, const Call& call, MemberIndex self) {
  std::vector<uint64_t> expected;
  std::vector<uint64_t> sent;
  for (const MemberIndex sender : senders) {
    expected.push_back(call.receives[sender].count);
    if (sender != self) continue;
    for (const Region& part : call.sends) sent.push_back(part.count);
  }
  return Writer().put_list(expected).put_list(sent);
}

// Describes the first few parts whose sender and receiver differ in size. All members have made the
// same call otherwise.
Coroutine<std::string> list_mismatched_parts(CollectiveContext& context, const Channel& channel,
                                             const Call& call, uint32_t sequence) {
  std::vector<Rank> senders = co_await find_mismatched_senders(context, channel, call, sequence);
  const size_t other_senders = senders.size() - std::min(senders.size(), MismatchedParts::kListed);
  senders.resize(senders.size() - other_senders);
  Writer own = counts_concerning(senders, call, channel.self());
  const auto records = co_await share_records(context, channel, sequence, std::move(own));

  MismatchedParts parts;
  for (size_t index = 0; index < senders.size(); ++index) {
    Reader sender(records[senders[index]]);
    sender.get_list<uint64_t>();
    const auto sent = sender.get_list<uint64_t>();
    for (MemberIndex to = 0; to < channel.size(); ++to) {
      const auto expected = Reader(records[to]).get_list<uint64_t>();
      Reader::require(sent.size() == records.size() && expected.size() == senders.size());
      parts.compare(channel.members()[senders[index]], channel.members()[to], sent[to],
                    expected[index]);
    }
  }
  co_return parts.describe(other_senders);
}

}  // namespace

Coroutine<SharedRecords> share_records(CollectiveContext& context, const Channel& channel,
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
  const bool agreed = co_await attempt(context, call, sequence);

  SharedRecords records(channel.size());
  call.sends = sending(own.bytes());
  for (MemberIndex member = 0; member < channel.size(); ++member) {
    Reader::require(agreed && sizes[member] <= kMaxRecordBytes);
    records[member].resize(sizes[member]);
    call.receives[member] = {records[member].data(), sizes[member]};
  }
  co_await attempt(context, call, sequence);
  co_return records;
}

Coroutine<std::string> list_texts(CollectiveContext& context, const Channel& channel,
                                  uint32_t sequence, std::string own) {
  Writer record;
  record.put_text(own);
  const auto records = co_await share_records(context, channel, sequence, std::move(record));
  Variants variants;
  for (MemberIndex member = 0; member < channel.size(); ++member) {
    variants.add(channel.members()[member], Reader(records[member]).get_text());
  }
  co_return variants.describe("calls");
}

Coroutine<std::optional<Failure>> settle_disagreement(CollectiveContext& context,
                                                      const Channel& channel, Call& call,
                                                      uint32_t sequence, std::string subject,
                                                      std::string call_site,
                                                      uint32_t shared_sequence) {
  const Fingerprint fingerprint = call.fingerprint(sequence);
  const bool compares_site = std::exchange(call.site_balance, 0) != 0;
  Writer own;
  own.put_text(call.describe()).put_text(call_site).put(fingerprint);
  own.put(call.sizes(channel.self())).put(static_cast<uint8_t>(compares_site));
  const auto records = co_await share_records(context, channel, shared_sequence, std::move(own));
  const std::vector<CallRecord> calls = read_call_records(records);
  const bool only_lines = calls_agree(calls);
  if (only_lines && !sites_differ(calls)) {
    const bool agreed = co_await attempt(context, call, sequence);
    Reader::require(agreed);
    co_return std::nullopt;
  }
  std::string text = str_format("ranks disagree on {} of {}{}", subject, channel.title(),
                                list_calls(channel, calls, only_lines));
  const auto alike = std::ranges::count(calls, fingerprint, &CallRecord::fingerprint);
  if (only_lines) {
    text += "\n  only the lines differ, which PLAIT_CHECK_CALL_SITES=1 makes an error";
  } else if (alike == channel.size() && has_parts(call.operation) && call.refusal.empty()) {
    text += co_await list_mismatched_parts(context, channel, call, shared_sequence);
  }
  co_return Failure{Failure::Kind::mismatch, std::move(text)};
}

}  // namespace plait
