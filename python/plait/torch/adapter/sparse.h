#pragma once

#include "torch_call.h"

namespace plait::adapter {

// Reduces a sparse COO tensor in place: every rank gathers all entries and adds up equal indices.
// The exchange of sizes that comes first always blocks, so that the gathers after it keep their
// place in the group's order of calls. No state.
void all_reduce_sparse(TorchCall& call, const Group& group, const at::Tensor& tensor,
                       const c10d::ReduceOp& op);

}  // namespace plait::adapter
