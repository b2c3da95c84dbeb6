// Gives a blocking call its call site (the program's "file:line"), which only the calling thread
// can find, and turns call sites into numbers for the agreement check. No state.

#include "group/call_site.h"

#include <utility>

#include "base/hash.h"

namespace plait {
namespace {

// Calls that end sooner never look for their call site. Timeouts and warnings need it.
constexpr Duration kCallSiteDelay = std::chrono::milliseconds(5);

}  // namespace

void give_call_site_when_needed(Loop& loop, Loop::Waiter& waiter, Completion& completion) {
  const auto has_ended = [&] { return completion.done.load(std::memory_order_acquire); };
  if (has_ended()) return;
  waiter.wait(
      [&] { return has_ended() || completion.wants_call_site.load(std::memory_order_relaxed); },
      loop.now() + kCallSiteDelay);
  if (has_ended()) return;
  std::string call_site = loop.pending().find_call_site();
  const Loop::Lock lock(loop);
  completion.call_site = std::move(call_site);
}

std::string_view without_folders(std::string_view call_site) {
  const size_t slash = call_site.rfind('/');
  return slash == std::string_view::npos ? call_site : call_site.substr(slash + 1);
}

uint64_t hash_call_site(std::string_view call_site) {
  return call_site.empty() ? 0 : hash_text(without_folders(call_site)) | 1;
}

// The first member subtracts what all the others add, so the sum is zero if they have its call
// site.
uint64_t site_balance(std::string_view call_site, MemberIndex self, int size) {
  const uint64_t hash = hash_call_site(call_site);
  return self == 0 ? hash * static_cast<uint64_t>(1 - size) : hash;
}

}  // namespace plait
