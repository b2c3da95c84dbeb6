// all_reduce of a sparse COO tensor: the ranks exchange their entry counts, gather all indices and
// values, and each sums them locally. No state.

#include "sparse.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <numeric>

#include "staging.h"

namespace plait::adapter {
namespace {

// Returns each rank's number of entries, after checking that shapes and reductions are equal.
std::vector<int64_t> exchange_sizes(const Group& group, const at::Tensor& tensor, bool averages,
                                    const CallOptions& options) {
  std::vector<int64_t> mine = {tensor._nnz(), averages, tensor.sparse_dim()};
  mine.insert(mine.end(), tensor.sizes().begin(), tensor.sizes().end());
  std::vector<int64_t> all(mine.size() * group.size());
  group.all_gather(all, mine, options);

  const auto row = [&](Rank rank) {
    return at::IntArrayRef(all).slice(rank * mine.size(), mine.size());
  };
  const auto describe = [&](Rank rank) {
    return c10::str("\n  rank ", group.members()[rank], ": ", row(rank)[1] ? "avg" : "sum",
                    " of shape ", row(rank).slice(3), " with ", row(rank)[2], " sparse dimensions");
  };
  std::vector<int64_t> entries;
  for (Rank rank = 0; rank < group.size(); ++rank) {
    if (row(rank).slice(1) != row(0).slice(1)) {
      throw MismatchError(c10::str("ranks disagree on a sparse all_reduce of group \"",
                                   group.name(), "\"", describe(0), describe(rank)));
    }
    entries.push_back(row(rank)[0]);
  }
  return entries;
}

// Returns the tensor that will hold all ranks' rows.
at::Tensor gather_rows(TorchCall& call, const Group& group, const at::Tensor& rows,
                       const std::vector<int64_t>& row_counts) {
  std::vector<int64_t> shape = rows.sizes().vec();
  shape[0] = std::accumulate(row_counts.begin(), row_counts.end(), int64_t{0});
  at::Tensor all = at::empty(shape, rows.options());
  std::vector<size_t> counts(row_counts.begin(), row_counts.end());
  for (size_t& count : counts) count *= c10::multiply_integers(rows.sizes().slice(1));
  call.step([&](const CallOptions& options) {
    const Parts output(call.writes(all), counts);
    return group.all_gather(output, call.reads(rows), options);
  });
  return all;
}

}  // namespace

void all_reduce_sparse(TorchCall& call, const Group& group, const at::Tensor& tensor,
                       const c10d::ReduceOp& op) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Reduction reduction = call.reduction(op);
  const bool averages =
      reduction.op == ReduceOp::avg && !at::isIntegralType(tensor.scalar_type(), true);
  CallOptions options = {.timeout = call.timeout()};
  if (reduction.op != ReduceOp::sum && !averages) {
    options.refusal = "a sparse all_reduce takes SUM, or AVG of floating-point values";
  }

  const at::Tensor mine = tensor.coalesce().cpu();
  const std::vector<int64_t> entries =
      translating(call.timeout(), [&] { return exchange_sizes(group, mine, averages, options); });
  const at::Tensor indices = gather_rows(call, group, mine._indices().t(), entries);
  const at::Tensor values = gather_rows(call, group, mine._values(), entries);
  call.on_success([tensor, indices, values, options = mine.options(),
                   stream = current_stream(tensor.device()),
                   divisor = averages ? group.size() : 1] {
    const at::Tensor sum =
        at::_sparse_coo_tensor_unsafe(indices.t(), values, tensor.sizes(), options).coalesce();
    if (divisor != 1) sum._values().div_(divisor);
    // The copy allocates, and CUDA memory belongs to the stream that allocated it.
    const c10::StreamGuard callers(stream);
    tensor.copy_(sum);
  });
}

}  // namespace plait::adapter
