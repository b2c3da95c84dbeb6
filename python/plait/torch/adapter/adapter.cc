// The adapter is one translation unit, because parsing PyTorch's headers is most of its build time.

// NOLINTBEGIN(bugprone-suspicious-include)
#include "async_call.cc"
#include "autograd.cc"
#include "backend.cc"
#include "call.cc"
#include "collectives.cc"
#include "errors.cc"
#include "interpreter.cc"
#include "job.cc"
#include "module.cc"
#include "overlap.cc"
#include "promise.cc"
#include "rendezvous.cc"
#include "sparse.cc"
#include "staging.cc"
#include "tensors.cc"
#include "work.cc"
// NOLINTEND(bugprone-suspicious-include)
