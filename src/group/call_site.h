#pragma once

#include <cstdint>
#include <string_view>

#include "base/ids.h"
#include "base/loop.h"
#include "group/completion.h"

// How a call that runs on the loop learns its call site (the program's "file:line"), and how
// members compare theirs. No state.

namespace plait {

// For a thread that blocks on a call whose Completion::call_site is unset, before it does anything
// else. Waits until the call has ended, wants its call site, or has lasted some milliseconds. Then
// gives the call site, unless the call has ended. The loop's lock must not be held.
void give_call_site_when_needed(Loop& loop, Loop::Waiter& waiter, Completion& completion);

// What members compare of a call site: "train.py:88". Hosts may keep a program in different
// folders.
std::string_view without_folders(std::string_view call_site);

// A hash of without_folders(call_site). It is 0 if `call_site` is empty, and odd otherwise.
uint64_t hash_call_site(std::string_view call_site);

// Call::site_balance for member `self` of a group of `size`. Zero if `call_site` is empty.
uint64_t site_balance(std::string_view call_site, MemberIndex self, int size);

}  // namespace plait
