// The adapter makes Plait a torch.distributed backend, and lets its guard watch other backends.
// plait/torch/_build.py compiles this file against the installed PyTorch. It is one translation
// unit, because parsing PyTorch's headers takes most of the build time.

// NOLINTBEGIN(bugprone-suspicious-include)
#include "async_call.cc"
#include "async_call_list.cc"
#include "autograd.cc"
#include "backend.cc"
#include "collectives.cc"
#include "errors.cc"
#include "future_completer.cc"
#include "guard_call.cc"
#include "guard_gloo.cc"
#include "guard_kernels.cc"
#include "guard_session.cc"
#include "guard_work.cc"
#include "interpreter.cc"
#include "module.cc"
#include "overlap.cc"
#include "rendezvous.cc"
#include "shared_context.cc"
#include "sparse.cc"
#include "staging.cc"
#include "tensors.cc"
#include "torch_call.cc"
#include "torch_call_arguments.cc"
#include "torch_work.cc"
// NOLINTEND(bugprone-suspicious-include)
