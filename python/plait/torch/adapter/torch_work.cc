// Implements PyTorch's Work (waiting, errors and futures) by forwarding to an AsyncCall, which does
// the locking. The only state that changes here is one atomic flag.

#include "torch_work.h"

#include <ATen/core/jit_type.h>

namespace plait::adapter {
namespace {

std::vector<c10::Device> cuda_devices(at::TensorList tensors) {
  std::vector<c10::Device> devices;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cuda()) devices.push_back(tensor.device());
  }
  return devices;
}

bool is_small(at::TensorList tensors) {
  constexpr int64_t kSmallBytes = 256 << 10;
  int64_t size_bytes = 0;
  for (const at::Tensor& tensor : tensors) size_bytes += tensor.numel() * tensor.element_size();
  return size_bytes <= kSmallBytes;
}

c10::IValue result_of(const TorchCall& settled) {
  auto result = c10d::WorkResult::SUCCESS;
  if (settled.error()) {
    result = settled.timed_out() ? c10d::WorkResult::TIMEOUT : c10d::WorkResult::COMM_ERROR;
  }
  return static_cast<int64_t>(result);
}

}  // namespace

TorchWork::TorchWork(std::shared_ptr<AsyncCall> call, int rank, c10d::OpType type,
                     at::TensorList results)
    : c10d::Work(rank, type), call_(std::move(call)), results_(results.begin(), results.end()) {}

TorchWork::~TorchWork() {
  try {
    // The callback keeps the call and its tensors alive until it has ended.
    if (!call_->poll()) call_->then([] {}, TorchCall::Interest::observes);
  } catch (const std::exception&) {
    try {
      call_->cancel();        // Nothing can keep its memory alive.
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): in a forked child nothing is running.
    }
  }
}

std::exception_ptr TorchWork::exception() const { return call_->poll() ? call_->error() : nullptr; }

int TorchWork::sourceRank() const {
  const std::optional<Rank> source = call_->poll() ? call_->source() : std::nullopt;
  TORCH_CHECK(source, "plait: only a receive that has succeeded has a source rank");
  return *source;
}

bool TorchWork::wait(Milliseconds timeout) {
  translating(timeout, [&] { call_->finish(timeout); });
  synchronize();  // Leaves PyTorch's registry of work in flight.
  if (call_->error()) std::rethrow_exception(call_->error());
  return true;
}

c10::IValue TorchWork::future_value() const {
  const at::TensorList all(results_);
  if (result_rows_ <= 1) return c10::List<at::Tensor>(all);
  c10::List<c10::List<at::Tensor>> rows;
  const size_t width = all.size() / result_rows_;
  for (size_t row = 0; row < result_rows_; ++row) rows.emplace_back(all.slice(row * width, width));
  return rows;
}

FuturePtr TorchWork::getFuture() {
  const c10::IValue value = future_value();
  const auto outcome = [value](const TorchCall& settled) {
    if (settled.error()) std::rethrow_exception(settled.error());
    return c10::IValue(value);
  };
  const auto fresh =
      std::make_shared<FutureCompleter>(value.type(), cuda_devices(results_), outcome);
  // PyTorch's own wait for a future cannot finish the call, as wait() does.
  if (!c10d::isP2POp(retrieveOpType()) && is_small(results_)) {
    translating(call_->timeout(), [&] { call_->wait_briefly(); });
  }
  return call_->future(AsyncCall::FutureKind::value, fresh, TorchCall::Interest::waits);
}

FuturePtr TorchWork::getFutureResult() {
  const auto fresh =
      std::make_shared<FutureCompleter>(c10::IntType::get(), std::vector<c10::Device>(), result_of);
  const bool observes = recorder_asks_next_.exchange(false);
  return call_->future(AsyncCall::FutureKind::result, fresh,
                       observes ? TorchCall::Interest::observes : TorchCall::Interest::waits);
}

}  // namespace plait::adapter
