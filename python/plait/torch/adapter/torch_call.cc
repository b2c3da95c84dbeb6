// Turns the tensors of one PyTorch call into arrays for its *steps* (calls on a plait::Group), and
// *settles* the call when they have ended: it writes back temporary copies, or translates the
// error. One thread issues the steps. Afterwards the thread that moves the atomic `state_` from
// running to settling owns the outcome, until it stores settled.

#include "torch_call.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <utility>

#include "interpreter.h"
#include "overlap.h"
#include "staging.h"

namespace plait::adapter {
namespace {

// Once a callback has been idle for this long, later callbacks run on another thread. It may be
// blocked inside PyTorch on a later future, which Plait cannot see. Or the program may be waiting
// for such a future, which Gloo would complete concurrently.
constexpr Seconds kBlockedCallback(0.2);

// About what the hand-offs to the loop's thread and to the callback thread take.
constexpr std::chrono::microseconds kBriefWait(50);

bool has_lazy_bits(const at::Tensor& tensor) { return tensor.is_conj() || tensor.is_neg(); }

// A contiguous copy, with lazy conjugation and negation applied.
at::Tensor plain_copy(const at::Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  return tensor.clone(at::MemoryFormat::Contiguous);
}

bool is_timeout(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const TimeoutError&) {
    return true;
  } catch (...) {
    return false;
  }
}

}  // namespace

TorchCall::TorchCall(bool async_op, Milliseconds timeout, Milliseconds group_timeout)
    : options_{.async_op = async_op}, timeout_(timeout.count() > 0 ? timeout : group_timeout) {
  if (timeout.count() > 0) options_.timeout = timeout;
}

void TorchCall::profile(const std::string& backend, const char* operation, at::TensorList inputs) {
  auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
  if (!callbacks) return;
  auto event = std::make_shared<at::RecordFunction>(std::move(*callbacks));
  event->_setAsync();
  const std::vector<c10::IValue> values(inputs.begin(), inputs.end());
  event->before(backend + ":" + operation,
                c10::ArrayRef<const c10::IValue>(values.data(), values.size()));
  end_profile_ = at::wrapPropagateTLSState([event] { event->end(); });
}

bool TorchCall::accept(const at::Tensor& tensor) {
  std::string reason = why_unsupported(tensor);
  if (reason.empty()) return true;
  refuse(std::move(reason));
  return false;
}

// Gives a CUDA tensor a copy in pinned memory. A failure refuses the step, so that the peers learn
// of it.
Array TorchCall::stage(const at::Tensor& tensor, Access access) {
  if (access != Access::read && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    refuse("an output overlaps itself");
    return {};
  }
  try {
    const at::Tensor pinned = access == Access::write ? pinned_like(tensor) : download(tensor);
    keep_alive(pinned);
    if (access == Access::read) return readable_view(pinned);
    on_success(deferred_upload(tensor.variable_data(), pinned));
    return writable_view(pinned);
  } catch (const c10::Error& error) {
    refuse(c10::str("cannot stage a tensor from ", tensor.device(), ": ",
                    error.what_without_backtrace()));
    return {};
  }
}

void TorchCall::keep_alive(const at::Tensor& tensor) {
  if (tensor.has_storage()) kept_alive_.push_back(tensor.storage());
}

// A plain copy, which is written back on success to the memory that `output` has now.
at::Tensor TorchCall::temporary_for(const at::Tensor& output) {
  at::Tensor copy = plain_copy(output);
  on_success([target = output.variable_data(), copy] { write_back(target, copy); });
  return copy;
}

Array TorchCall::write_in_place(const at::Tensor& tensor) {
  keep_alive(tensor);
  Array array = writable_view(tensor);  // First: this may move copy-on-write data.
  written_.emplace_back(tensor);
  return array;
}

// The core refuses to update an expanded tensor.
Array TorchCall::updates(const at::Tensor& tensor) {
  if (!accept(tensor)) return {};
  if (tensor.is_cuda()) return stage(tensor, Access::update);
  return has_lazy_bits(tensor) ? write_in_place(temporary_for(tensor)) : write_in_place(tensor);
}

Array TorchCall::writes(const at::Tensor& tensor) {
  if (!accept(tensor)) return {};
  if (tensor.is_cuda()) return stage(tensor, Access::write);
  const bool indirect = has_lazy_bits(tensor) || is_expanded(tensor);
  return indirect ? write_in_place(temporary_for(tensor)) : write_in_place(tensor);
}

std::vector<at::Tensor> TorchCall::without_overlaps(at::TensorList outputs) {
  std::vector<bool> shared;
  for_each_overlap(outputs, [&](size_t i, size_t j) {
    shared.resize(outputs.size());
    shared[i] = true;
    shared[j] = true;
  });
  std::vector<at::Tensor> targets = outputs.vec();
  for (size_t i = 0; i < shared.size(); ++i) {
    if (shared[i]) targets[i] = temporary_for(outputs[i]);
  }
  return targets;
}

std::vector<at::Tensor> TorchCall::without_overwritten(at::TensorList inputs,
                                                       at::TensorList outputs) {
  std::vector<at::Tensor> sources = inputs.vec();
  const size_t steps = inputs.size();
  if (steps < 2) return sources;
  std::vector<at::Tensor> all = sources;
  all.insert(all.end(), outputs.begin(), outputs.end());
  for_each_overlap(all, [&](size_t i, size_t j) {
    const bool overwritten = i < steps && j >= steps && j % steps < i;
    if (overwritten && sources[i].is_same(inputs[i])) sources[i] = plain_copy(inputs[i]);
  });
  return sources;
}

Array TorchCall::reads(const at::Tensor& tensor, bool in_place) {
  if (!accept(tensor)) return {};
  if (tensor.is_cuda()) return stage(tensor, Access::read);
  const Extent extent(tensor);
  const auto overlaps = [&](const Extent& output) { return output.overlaps(extent); };
  const bool copy = has_lazy_bits(tensor) || (!in_place && std::ranges::any_of(written_, overlaps));
  const auto view_of = [this](const at::Tensor& source) {
    keep_alive(source);
    return readable_view(source);
  };
  return copy ? view_of(plain_copy(tensor)) : view_of(tensor);
}

Parts TorchCall::writes_each(at::TensorList tensors) {
  std::vector<Array> arrays;
  arrays.reserve(tensors.size());
  for (const at::Tensor& tensor : without_overlaps(tensors)) arrays.push_back(writes(tensor));
  return arrays;
}

Parts TorchCall::reads_each(at::TensorList tensors, int in_place_index) {
  std::vector<Array> arrays;
  arrays.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    arrays.push_back(reads(tensor, std::ssize(arrays) == in_place_index));
  }
  return arrays;
}

Reduction TorchCall::reduction(const c10d::ReduceOp& op) {
  switch (op.op_) {
      // clang-format off
    case c10d::ReduceOp::SUM: return ReduceOp::sum;
    case c10d::ReduceOp::AVG: return ReduceOp::avg;
    case c10d::ReduceOp::PRODUCT: return ReduceOp::product;
    case c10d::ReduceOp::MIN: return ReduceOp::min;
    case c10d::ReduceOp::MAX: return ReduceOp::max;
    case c10d::ReduceOp::BAND: return ReduceOp::band;
    case c10d::ReduceOp::BOR: return ReduceOp::bor;
    case c10d::ReduceOp::BXOR: return ReduceOp::bxor;
    default: break;
      // clang-format on
  }
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM || !op.supplement_) {
    refuse("the reduction is unknown, or is PREMUL_SUM without a factor");
    return {};
  }
  const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
  return {ReduceOp::premul_sum, factor.tensor_factor.defined() ? factor.tensor_factor.item<double>()
                                                               : factor.double_factor};
}

void TorchCall::refuse(std::string reason) {
  if (!options_.refusal.empty()) return;
  refusal_ = std::move(reason);
  options_.refusal = refusal_;
}

void TorchCall::compress(Compression compression, std::string_view key) {
  options_.compress = compression;
  options_.key = key;
}

void TorchCall::end_issue() {
  if (steps_.empty()) {
    settle();
    if (error_) std::rethrow_exception(error_);
  } else if (error_) {
    std::rethrow_exception(translate(error_, timeout_));
  } else if (end_profile_ || !on_success_.empty()) {
    then([] {}, Interest::observes);  // Those are due when the steps end, even if nobody waits.
  }
}

bool TorchCall::try_settle() {
  State seen = State::running;
  if (!state_.compare_exchange_strong(seen, State::settling)) return seen == State::settled;
  for (const plait::Work& work : steps_) {
    if (!error_) error_ = work.error();
  }
  if (error_) {
    timed_out_ = is_timeout(error_);
    error_ = translate(error_, timeout_);
  } else if (!on_success_.empty()) {
    try {
      const at::AutoDispatchBelowADInplaceOrView no_autograd;
      for (const auto& action : on_success_) action();
    } catch (const std::exception&) {
      error_ = std::current_exception();
    }
  }
  if (end_profile_) std::exchange(end_profile_, nullptr)();
  state_ = State::settled;
  state_.notify_all();
  return true;
}

void TorchCall::settle() {
  if (try_settle()) return;
  const WithoutGil unlocked;
  state_.wait(State::settling);
}

bool TorchCall::poll() {
  if (state_ == State::settled) return true;
  return std::ranges::all_of(steps_, &plait::Work::is_completed) && try_settle();
}

void TorchCall::wait() {
  if (state_ == State::settled) return;
  for (const plait::Work& work : steps_) {
    try {
      work.wait();
    } catch (const Error&) {
      if (!work.is_completed()) throw;  // In a forked child. Otherwise settle() reads the error.
    }
  }
  settle();
}

bool TorchCall::wait_for(Milliseconds timeout) const {
  const auto start = std::chrono::steady_clock::now();
  try {
    return std::ranges::all_of(steps_, [&](const plait::Work& work) {
      const Seconds spent = std::chrono::steady_clock::now() - start;
      return work.wait_for(std::max<Seconds>(Seconds(timeout) - spent, Milliseconds(1)));
    });
  } catch (...) {
    cancel();  // Ctrl-C ends the call, as it does in wait().
    throw;
  }
}

void TorchCall::wait_briefly() const {
  if (state_ != State::running || steps_.empty()) return;
  const WithoutGil unlocked;
  steps_.back().wait_for(kBriefWait);
}

std::vector<Rank> TorchCall::awaited_ranks() const {
  const auto* const running = std::ranges::find_if_not(steps_, &plait::Work::is_completed);
  return running == steps_.end() ? std::vector<Rank>() : running->awaited_ranks();
}

void TorchCall::then(std::function<void()> callback, Interest interest) {
  auto awaited = std::make_shared<std::atomic<size_t>>(steps_.size() + 1);
  const auto on_step_end = [self = shared_from_this(), awaited,
                            callback = std::move(callback)](const std::exception_ptr&) {
    if (--*awaited > 0) return;
    self->settle();
    try {
      callback();
    } catch (const std::exception& error) {
      TORCH_WARN("plait: a future's callback failed: ", error.what());
    }
  };
  const CallbackOptions options = {.overtaken_after = kBlockedCallback,
                                   .starts_timeout = interest == Interest::waits,
                                   .is_awaited = interest == Interest::waits};
  for (const plait::Work& work : steps_) work.then(on_step_end, options);
  on_step_end(nullptr);
}

void TorchCall::cancel() const {
  for (const plait::Work& work : steps_) work.cancel();
}

std::optional<Rank> TorchCall::source() const {
  return steps_.empty() ? std::nullopt : steps_.front().source();
}

}  // namespace plait::adapter
