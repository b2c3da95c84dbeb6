// The collectives, sends and receives of the torch.distributed backend. Each turns PyTorch's
// arguments into one or more *steps*, which are calls on the plait::Group. A wrong argument does
// not throw at once: it *refuses* the step, which then fails on the peers too, so that none hangs.
//
// No state of its own: a call's state is in its TorchCall, which only the calling thread uses here.

#include <algorithm>
#include <limits>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <type_traits>

#include "backend.h"
#include "sparse.h"

namespace plait::adapter {
namespace {

using c10d::OpType;

// PyTorch passes no options to send and recv.
struct PeerOptions {
  bool asyncOp = true;
  Milliseconds timeout = c10d::kUnsetTimeout;
};

// PyTorch wraps most arguments in a list of one, a relic of several GPUs to a process.
template <typename T>
const T& only(TorchCall& call, const std::vector<T>& list) {
  if (list.size() == 1) return list.front();
  call.refuse(c10::str("expected a list of one, and got a list of ", list.size()));
  static const T none;
  return none;
}

at::TensorList first_list(const TensorLists& lists) {
  return lists.empty() ? at::TensorList() : at::TensorList(lists.front());
}

// Clamps, so that a huge root cannot wrap round to a valid rank and Plait still refuses it.
Rank to_rank(int64_t root) {
  using Limits = std::numeric_limits<Rank>;
  return std::clamp<int64_t>(root, Limits::min(), Limits::max());
}

bool is_entry(const at::Tensor& tensor, at::TensorList list, Rank rank) {
  return rank < std::ssize(list) && is_part_of(tensor, list[rank]);
}

// The element counts for splits of the first dimension. No splits means equal ones.
std::vector<size_t> split_counts(TorchCall& call, const at::Tensor& tensor, const Splits& splits,
                                 int size, const char* which) {
  if (!why_unsupported(tensor).empty()) return {};
  const int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
  if (splits.empty()) {
    if (rows % size != 0) {
      call.refuse(
          c10::str("the ", which, "'s ", rows, " rows do not divide among ", size, " ranks"));
    }
    return {};
  }
  std::vector<size_t> counts;
  int64_t left = rows;
  for (const int64_t split : splits) {
    if (split < 0 || split > left) break;
    left -= split;
    counts.push_back(split == 0 ? 0 : split * (tensor.numel() / rows));
  }
  if (left != 0 || counts.size() != splits.size() || std::ssize(splits) != size) {
    call.refuse(c10::str("the ", which, " split sizes ", at::IntArrayRef(splits), " do not cut ",
                         rows, " rows into ", size, " parts"));
  }
  return counts;
}

// A coalesced call of no tensors makes one refused step, so that the peers learn of it.
void refuse_if_empty(TorchCall& call, const Group& group, at::TensorList tensors,
                     const char* reason) {
  if (!tensors.empty()) return;
  call.refuse(reason);
  call.step([&](const CallOptions& options) { return group.barrier(options); });
}

// Gloo's words, which PyTorch's tests look for.
constexpr const char* kNoTensors = "a coalesced call requires non-empty tensor list";
constexpr const char* kNoInputs = "a coalesced call requires non-empty input tensor list";

// Makes a step of each pair, or one refused step if the lists do not pair up. The steps act as if
// they read all inputs before they write any output.
template <typename Step>
void for_each_pair(TorchCall& call, at::TensorList outputs, at::TensorList inputs,
                   const Step& step) {
  if (outputs.size() != inputs.size()) {
    call.refuse(c10::str("got ", outputs.size(), " outputs for ", inputs.size(), " inputs"));
    step(at::Tensor(), at::Tensor());
    return;
  }
  const Tensors targets = call.without_overlaps(outputs);
  const Tensors sources = TorchCall::without_overwritten(inputs, targets);
  for (size_t i = 0; i < sources.size(); ++i) step(targets[i], sources[i]);
}

// Gloo's reductions bypass autograd, except for the in-place division of an average.
Autograd autograd_for(const c10d::ReduceOp& op) {
  return op.op_ == c10d::ReduceOp::AVG ? Autograd::modified : Autograd::unaware;
}

void all_reduce_step(TorchCall& call, const Group& group, const at::Tensor& tensor,
                     const c10d::ReduceOp& op) {
  call.step([&](const CallOptions& options) {
    return group.all_reduce(call.updates(tensor), call.reduction(op), options);
  });
}

void all_gather_list_step(TorchCall& call, const Group& group, at::TensorList outputs,
                          const at::Tensor& input) {
  call.step([&](const CallOptions& options) {
    const Parts parts = call.writes_each(outputs);
    const bool in_place = is_entry(input, outputs, group.rank());
    return group.all_gather(parts, call.reads(input, in_place), options);
  });
}

void all_gather_step(TorchCall& call, const Group& group, const at::Tensor& output,
                     const at::Tensor& input) {
  call.step([&](const CallOptions& options) {
    const Parts parts = call.writes(output);
    const bool in_place = is_part_of(input, output, group.rank(), group.size());
    return group.all_gather(parts, call.reads(input, in_place), options);
  });
}

void reduce_scatter_step(TorchCall& call, const Group& group, const at::Tensor& output,
                         const at::Tensor& input, const c10d::ReduceOp& op) {
  call.step([&](const CallOptions& options) {
    const Array part = call.writes(output);
    const bool in_place = is_part_of(output, input, group.rank(), group.size());
    return group.reduce_scatter(part, call.reads(input, in_place), call.reduction(op), options);
  });
}

}  // namespace

template <typename CallOpts, typename Issue>
c10::intrusive_ptr<TorchWork> Backend::run(const Description& what, const CallOpts& opts,
                                           const Issue& issue) {
  const Group& current = group();
  const auto make_steps = [&](TorchCall& call) {
    call.profile(identity_.backend_name, what.name, what.inputs);
    issue(call);
    call.end_issue();
    tell_autograd(what.autograd, what.results);
  };
  // As with NCCL, a blocking call has no handle: wrapping one for Python and waiting on it take
  // longer than a small collective. PyTorch's registry of work in flight and its flight recorder
  // need one, though.
  if (!opts.asyncOp && !recorded_ && !c10d::allow_inflight_collective_as_graph_input()) {
    TorchCall call(false, opts.timeout, timeout());
    make_steps(call);
    return nullptr;
  }
  const auto call = std::make_shared<AsyncCall>(opts.asyncOp, opts.timeout, timeout());
  if (what.follows != 0) call->follow(async_calls_, what.follows);
  // Made first: if a later step throws, its destructor keeps the earlier steps' tensors alive.
  auto work = c10::make_intrusive<TorchWork>(call, rank_, what.type, what.results);
  make_steps(*call);
  work->set_sequence_number(current.sequence_number());
  if (recorded_) work->expect_recorder();
  if (opts.asyncOp) async_calls_->add(call, !std::is_same_v<CallOpts, PeerOptions>);
  return work;
}

// Plait ends the steps of earlier collectives before the barrier's. Writing back their outputs and
// completing their futures is the adapter's work, so the barrier waits for that here.
WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  const uint64_t cursor = async_calls_->cursor();
  const Description what = {.type = OpType::BARRIER, .name = "barrier", .follows = cursor};
  WorkPtr work = run(what, opts, [&](TorchCall& call) {
    call.step([&](const CallOptions& options) { return group().barrier(options); });
    if (cursor != 0)
      call.on_success([calls = async_calls_, cursor] { calls->settle_before(cursor); });
  });
  if (!opts.asyncOp && cursor != 0) async_calls_->finish_before(cursor);
  return work;
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return run({OpType::BROADCAST, "broadcast", tensors, tensors}, opts, [&](TorchCall& call) {
    call.step([&](const CallOptions& options) {
      const at::Tensor& tensor = only(call, tensors);
      if (opts.rootTensor != 0) call.refuse("rootTensor must be 0");
      const Array data = opts.rootRank == rank_ ? call.reads(tensor) : call.writes(tensor);
      return group().broadcast(data, to_rank(opts.rootRank), options);
    });
  });
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  const bool sparse = tensors.size() == 1 && tensors[0].is_sparse();
  const Description what = {OpType::ALLREDUCE, "all_reduce", tensors, tensors,
                            sparse ? Autograd::modified : autograd_for(opts.reduceOp)};
  return run(what, opts, [&](TorchCall& call) {
    const at::Tensor& tensor = only(call, tensors);
    if (sparse && (tensor.is_cpu() || tensor.is_cuda())) {
      all_reduce_sparse(call, group(), tensor, opts.reduceOp);
    } else {
      all_reduce_step(call, group(), tensor, opts.reduceOp);
    }
  });
}

WorkPtr Backend::average_compressed(const at::Tensor& tensor, const std::string& compress,
                                    const std::string& key) {
  const c10d::AllreduceOptions opts;
  return run({OpType::ALLREDUCE, "all_reduce", tensor, tensor}, opts, [&](TorchCall& call) {
    const std::optional<Compression> compression = parse_compression(compress);
    if (!compression) call.refuse(c10::str("compress is '", compress, "', which Plait lacks"));
    call.compress(compression.value_or(Compression::none), key);
    all_reduce_step(call, group(), tensor, c10d::ReduceOp::AVG);
  });
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  return allreduce(tensors, opts);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& opts) {
  const Description what = {OpType::ALLREDUCE_COALESCED, "all_reduce", tensors, tensors,
                            Autograd::modified};
  return run(what, opts, [&](TorchCall& call) {
    refuse_if_empty(call, group(), tensors, kNoTensors);
    for (const at::Tensor& tensor : call.without_overlaps(tensors)) {
      all_reduce_step(call, group(), tensor, opts.reduceOp);
    }
  });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  const Description what = {
      OpType::REDUCE, "reduce", tensors, tensors,
      opts.rootRank == rank_ ? autograd_for(opts.reduceOp) : Autograd::unaware};
  return run(what, opts, [&](TorchCall& call) {
    call.step([&](const CallOptions& options) {
      const at::Tensor& tensor = only(call, tensors);
      if (opts.rootTensor != 0) call.refuse("rootTensor must be 0");
      const Array data = opts.rootRank == rank_ ? call.updates(tensor) : call.reads(tensor);
      return group().reduce(data, to_rank(opts.rootRank), call.reduction(opts.reduceOp), options);
    });
  });
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  const Description what = {OpType::ALLGATHER, "all_gather", inputs, first_list(outputs),
                            Autograd::replaced};
  return run(what, opts, [&](TorchCall& call) {
    all_gather_list_step(call, group(), only(call, outputs), only(call, inputs));
  });
}

// outputs[rank][i] receives that rank's inputs[i].
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  Tensors results;
  for (const Tensors& row : outputs) results.insert(results.end(), row.begin(), row.end());
  const Description what = {OpType::ALLGATHER_COALESCED, "all_gather", inputs, results,
                            Autograd::replaced};
  auto work = run(what, opts, [&](TorchCall& call) {
    refuse_if_empty(call, group(), inputs, kNoInputs);
    const auto wrong_size = std::ranges::find_if(
        outputs, [&](const Tensors& row) { return row.size() != inputs.size(); });
    const Tensors targets = call.without_overlaps(results);
    const Tensors sources = TorchCall::without_overwritten(inputs, targets);
    for (size_t i = 0; i < sources.size(); ++i) {
      if (wrong_size != outputs.end()) {
        call.refuse(
            c10::str("got ", wrong_size->size(), " outputs for ", inputs.size(), " inputs"));
      }
      Tensors column;
      for (size_t j = i; j < targets.size(); j += sources.size()) column.push_back(targets[j]);
      all_gather_list_step(call, group(), column, sources[i]);
    }
  });
  if (work) work->set_result_rows(outputs.size());
  return work;
}

WorkPtr Backend::all_gather_single(at::Tensor& output, at::Tensor& input,
                                   const c10d::AllgatherOptions& opts) {
  const Description what = {OpType::_ALLGATHER_BASE, "all_gather", input, output,
                            Autograd::replaced};
  return run(what, opts, [&](TorchCall& call) { all_gather_step(call, group(), output, input); });
}

WorkPtr Backend::all_gather_single_coalesced(Tensors& outputs, Tensors& inputs,
                                             const c10d::AllgatherOptions& opts) {
  const Description what = {OpType::COALESCED, "all_gather", inputs, outputs, Autograd::replaced};
  return run(what, opts, [&](TorchCall& call) {
    if (outputs.empty()) refuse_if_empty(call, group(), inputs, kNoInputs);
    for_each_pair(call, outputs, inputs, [&](const at::Tensor& output, const at::Tensor& input) {
      all_gather_step(call, group(), output, input);
    });
  });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  const Description what = {OpType::GATHER, "gather", inputs, first_list(outputs),
                            opts.rootRank == rank_ ? Autograd::replaced : Autograd::unaware};
  return run(what, opts, [&](TorchCall& call) {
    call.step([&](const CallOptions& options) {
      const Parts parts = opts.rootRank == rank_ ? call.writes_each(only(call, outputs)) : Parts();
      const at::Tensor& input = only(call, inputs);
      const bool in_place = is_entry(input, first_list(outputs), rank_);
      return group().gather(parts, call.reads(input, in_place), to_rank(opts.rootRank), options);
    });
  });
}

WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                               const c10d::GatherOptions& opts) {
  const Description what = {OpType::GATHER, "gather", input, output,
                            opts.rootRank == rank_ ? Autograd::replaced : Autograd::unaware};
  return run(what, opts, [&](TorchCall& call) {
    call.step([&](const CallOptions& options) {
      const Parts parts = opts.rootRank == rank_ ? Parts(call.writes(output)) : Parts();
      const bool in_place = is_part_of(input, output, rank_, size_);
      return group().gather(parts, call.reads(input, in_place), to_rank(opts.rootRank), options);
    });
  });
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  return run({OpType::SCATTER, "scatter", first_list(inputs), outputs}, opts, [&](TorchCall& call) {
    call.step([&](const CallOptions& options) {
      const at::Tensor& output = only(call, outputs);
      const Array part = call.writes(output);
      const int in_place = is_entry(output, first_list(inputs), rank_) ? rank_ : -1;
      const Parts parts =
          opts.rootRank == rank_ ? call.reads_each(only(call, inputs), in_place) : Parts();
      return group().scatter(part, parts, to_rank(opts.rootRank), options);
    });
  });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  const Description what = {OpType::REDUCE_SCATTER, "reduce_scatter", first_list(inputs), outputs,
                            Autograd::replaced};
  return run(what, opts, [&](TorchCall& call) {
    call.step([&](const CallOptions& options) {
      const at::Tensor& output = only(call, outputs);
      const Array part = call.writes(output);
      const int in_place = is_entry(output, first_list(inputs), rank_) ? rank_ : -1;
      const Parts parts = call.reads_each(only(call, inputs), in_place);
      return group().reduce_scatter(part, parts, call.reduction(opts.reduceOp), options);
    });
  });
}

WorkPtr Backend::reduce_scatter_single(at::Tensor& output, at::Tensor& input,
                                       const c10d::ReduceScatterOptions& opts) {
  const Description what = {OpType::_REDUCE_SCATTER_BASE, "reduce_scatter", input, output,
                            Autograd::replaced};
  return run(what, opts, [&](TorchCall& call) {
    reduce_scatter_step(call, group(), output, input, opts.reduceOp);
  });
}

WorkPtr Backend::reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  const Description what = {OpType::COALESCED, "reduce_scatter", inputs, outputs,
                            Autograd::replaced};
  return run(what, opts, [&](TorchCall& call) {
    for_each_pair(call, outputs, inputs, [&](const at::Tensor& output, const at::Tensor& input) {
      reduce_scatter_step(call, group(), output, input, opts.reduceOp);
    });
  });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  const Description what = {OpType::ALLTOALL, "all_to_all", inputs, outputs, Autograd::replaced};
  return run(what, opts, [&](TorchCall& call) {
    call.step([&](const CallOptions& options) {
      const Parts received = call.writes_each(outputs);
      return group().all_to_all(received, call.reads_each(inputs), options);
    });
  });
}

WorkPtr Backend::all_to_all_single(at::Tensor& output, at::Tensor& input, Splits& output_splits,
                                   Splits& input_splits, const c10d::AllToAllOptions& opts) {
  return run({OpType::ALLTOALL_BASE, "all_to_all", input, output}, opts, [&](TorchCall& call) {
    call.step([&](const CallOptions& options) {
      const Parts received(call.writes(output),
                           split_counts(call, output, output_splits, size_, "output"));
      const Parts sent(call.reads(input), split_counts(call, input, input_splits, size_, "input"));
      return group().all_to_all(received, sent, options);
    });
  });
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  return run({OpType::SEND, "send", tensors, tensors}, PeerOptions(), [&](TorchCall& call) {
    call.step([&](const CallOptions& options) {
      return group().send(call.reads(only(call, tensors)), peer, tag, options);
    });
  });
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  return run({OpType::RECV, "recv", tensors, tensors}, PeerOptions(), [&](TorchCall& call) {
    call.step([&](const CallOptions& options) {
      if (peer == kAnySource) call.refuse("the source is rank -1; pass None for any source");
      return group().recv(call.writes(only(call, tensors)), peer, tag, options);
    });
  });
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  const Description what = {OpType::RECVANYSOURCE, "recvAnySource", tensors, tensors};
  return run(what, PeerOptions(), [&](TorchCall& call) {
    call.step([&](const CallOptions& options) {
      return group().recv(call.writes(only(call, tensors)), kAnySource, tag, options);
    });
  });
}

}  // namespace plait::adapter
