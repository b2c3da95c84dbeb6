// Turns the tensors and options of a TorchCall into the arguments of its steps, with temporary
// copies where the core cannot use a tensor in place. Only the thread that issues the call runs
// this.

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <utility>

#include "overlap.h"
#include "staging.h"
#include "torch_call.h"

namespace plait::adapter {
namespace {

bool has_lazy_bits(const at::Tensor& tensor) { return tensor.is_conj() || tensor.is_neg(); }

// A contiguous copy, with lazy conjugation and negation applied.
at::Tensor plain_copy(const at::Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  return tensor.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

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

}  // namespace plait::adapter
