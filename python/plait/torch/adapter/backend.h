#pragma once

#include <plait/mutex.h>

#include <atomic>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "async_call_list.h"
#include "autograd.h"
#include "shared_context.h"
#include "torch_work.h"
#include "version.h"

namespace plait::adapter {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using Splits = std::vector<int64_t>;

// PyTorch's backend interface over one Plait group. backend.cc has its life cycle, and
// collectives.cc its calls. Any thread may make calls. `mutex_` guards `context_` and changes of
// `group_`, so that abort() and shutdown() are safe from other threads.
class Backend final : public c10d::Backend {
 public:
  using OptionsPtr = c10::intrusive_ptr<Options>;

  struct Identity {
    std::string backend_name;            // As registered with PyTorch.
    std::vector<uint64_t> global_ranks;  // PyTorch's. Empty for the default group.
    Milliseconds timeout;
    StorePtr store;
  };

  // Has no peers until connect() or reconfigure().
  Backend(Identity identity, int rank, int size);
  ~Backend() override;

  // Opens a new context, whose ranks find each other through the store.
  void connect();
  // Opens one of the members of `group` instead.
  void connect_within(const Group& group);
  // Forms the backend of a group of `ranks`. Only those ranks call it.
  c10::intrusive_ptr<Backend> subgroup(const std::vector<Rank>& ranks, const std::string& name,
                                       Identity identity);
  // The members that have failed, or that an expired work.wait() waited for, as ranks of this
  // group.
  std::set<Rank> failed_ranks() const;
  // Whether shrink() goes on without a majority. PyTorch passes on no flag for that.
  void force_shrink(bool force) { force_shrink_ = force; }
  // The members that the group's error names. They may merely have aborted or left this group.
  std::vector<Rank> ranks_in_error() const;
  const std::vector<uint64_t>& global_ranks() const { return identity_.global_ranks; }
  // The group through which other contexts share this one's threads and connections. Null before
  // connect() or reconfigure(), and after shutdown().
  const Group* group_to_share() const {
    const ScopedLock lock(mutex_);
    return context_ ? &*group_ : nullptr;
  }
  // Not a copy: a timeout that is written there applies from the next call on.
  OptionsPtr options();
  // Notes that PyTorch's flight recorder watches this group. Call it before the first collective.
  void set_recorded() { recorded_ = true; }

  const std::string getBackendName() const override { return identity_.backend_name; }
  OptionsPtr getBackendOptions() override;
  void setTimeout(Milliseconds timeout) override;
  uint64_t getSequenceNumberForGroup() override { return group().sequence_number(); }
  c10d::ErrorType getError() override;
  void enableCollectivesTiming() override {}  // Only device events need enabling.
  void abort() override;
  // Waits for pending collectives, within their timeouts.
  void shutdown() override;

  bool supportsSplitting() const override { return true; }
  BackendPtr split(const StorePtr& store, const std::vector<int>& ranks,
                   const OptionsPtr& opts) override;
  BackendPtr merge(const StorePtr& store, const OptionsPtr& opts, const int& rank,
                   const int& size) override;
  bool supportsShrinking() const override { return true; }
  BackendPtr shrink(const std::vector<int64_t>& exclude, int flags,
                    const OptionsPtr& opts) override;

  // The CPU has no device index.
  bool supportsTensorAlloc(c10::DeviceIndex device) override { return device < 0; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;

  WorkPtr barrier(const c10d::BarrierOptions& opts) override;
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool name_all_ranks) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  // For the DDP comm hook: an asynchronous average, with error feedback if there is a `key`.
  WorkPtr average_compressed(const at::Tensor& tensor, const std::string& compress,
                             const std::string& key);
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& opts) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) override;
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  WorkPtr all_gather_single(at::Tensor& output, at::Tensor& input,
                            const c10d::AllgatherOptions& opts) PLAIT_OVERRIDE_SINCE_2_14;
  WorkPtr all_gather_single_coalesced(Tensors& outputs, Tensors& inputs,
                                      const c10d::AllgatherOptions& opts) PLAIT_OVERRIDE_SINCE_2_14;
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& opts) PLAIT_OVERRIDE_SINCE_2_14;
  WorkPtr reduce_scatter_single(at::Tensor& output, at::Tensor& input,
                                const c10d::ReduceScatterOptions& opts) PLAIT_OVERRIDE_SINCE_2_14;
  WorkPtr reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts)
      PLAIT_OVERRIDE_SINCE_2_14;
  WorkPtr all_to_all_single(at::Tensor& output, at::Tensor& input, Splits& output_splits,
                            Splits& input_splits,
                            const c10d::AllToAllOptions& opts) PLAIT_OVERRIDE_SINCE_2_14;

#if PLAIT_TORCH_SINCE(2, 14)
  bool supportsReconfigure() const override { return true; }
  std::string get_reconfigure_handle() const override { return reconfigure_handle_; }
  // No other thread may be using the group, except to abort it.
  WorkPtr reconfigure(const c10d::ReconfigureOptions& opts) override;
#else
  void setSequenceNumberForGroup() override {}  // Every rank starts at 0.
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& opts) override {
    return all_gather_single(output, input, opts);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& opts) override {
    return all_gather_single_coalesced(outputs, inputs, opts);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& opts) override {
    return reduce_scatter_single(output, input, opts);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& opts) override {
    return reduce_scatter_single_coalesced(outputs, inputs, opts);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Splits& output_splits,
                        Splits& input_splits, const c10d::AllToAllOptions& opts) override {
    return all_to_all_single(output, input, output_splits, input_splits, opts);
  }
#endif

 private:
  // What PyTorch's handle, profiler and autograd learn of a call.
  struct Description {
    c10d::OpType type;
    const char* name;
    at::TensorList inputs = {};
    at::TensorList results = {};
    Autograd autograd = Autograd::unaware;
    uint64_t follows = 0;  // For a barrier: the calls before this cursor must finish first.
  };

  // Creates a TorchCall and has `issue(call)` make its steps, which are calls on the Plait group.
  // Returns the handle, or null for a blocking call that needs none.
  template <typename CallOpts, typename Issue>
  c10::intrusive_ptr<TorchWork> run(const Description& what, const CallOpts& opts,
                                    const Issue& issue);

  // Both throw before connect() or reconfigure(); context() also after shutdown().
  const Group& group() const;
  std::shared_ptr<SharedContext> context() const;
  void attach(std::shared_ptr<SharedContext> context, Group group);
  void close();
  // Returns the options' timeout, and first passes it to the group if it has changed.
  Milliseconds timeout();
  Identity child_identity(const std::vector<Rank>& ranks, Milliseconds timeout) const;

  const Identity identity_;
  const std::string reconfigure_handle_;
  const OptionsPtr options_;
  std::atomic<Milliseconds> timeout_;  // The last one that was passed to the group.
  const std::shared_ptr<AsyncCallList> async_calls_ = std::make_shared<AsyncCallList>();
  bool recorded_ = false;
  std::set<int64_t> used_uuids_;  // Of reconfigure().

  std::atomic<bool> force_shrink_ = false;
  mutable Mutex mutex_;
  std::shared_ptr<SharedContext> context_ PLAIT_GUARDED_BY(mutex_);  // Null after shutdown().
  // Written under mutex_, which abort() takes. Calls read it unlocked: see reconfigure().
  std::optional<Group> group_;
};

}  // namespace plait::adapter
