#pragma once

#include "plait/context.h"
#include "runtime/mixed_plan.h"

namespace plait::mixed {

// Plays this rank's part of `plan`. Each wrong value and each error is a failure of the test.
void play(const Plan& plan, const Context& context);

}  // namespace plait::mixed
