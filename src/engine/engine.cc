// The engine's public handles: Engine, Stream, Done and MemoryRange. They forward to the Scheduler,
// whose lock guards the state. Only a stream's atomic `status` is used here without that lock, so
// that entering and leaving an idle stream is cheap.

#include "plait/engine.h"

#include <utility>

#include "base/text.h"
#include "engine/node.h"
#include "engine/scheduler.h"

namespace plait {

using detail::StreamState;

const std::string& Stream::name() const { return state().name; }

bool Stream::idle() const { return state().status.load(std::memory_order_acquire) == 0; }

bool Stream::try_enter() const {
  StreamState& stream = state();
  uint32_t idle = 0;
  return stream.ordered && stream.status.compare_exchange_strong(idle, StreamState::kEntered);
}

void Stream::leave() const {
  StreamState& stream = state();
  uint32_t status = StreamState::kEntered;
  if (stream.status.compare_exchange_strong(status, 0)) return;
  if ((status & StreamState::kEntered) == 0) {
    throw ArgumentError(
        str_format("cannot leave stream {}: it was not entered", quote(stream.name)));
  }
  // Instructions were queued while this thread was in the stream.
  stream.scheduler->leave(stream);
}

StreamState& Stream::state() const {
  if (state_ == nullptr) throw ArgumentError("this stream is empty; get one from make_stream");
  return *state_;
}

void Done::operator()(std::exception_ptr error) const {
  if (scheduler_ != nullptr) scheduler_->finish(*node_, serial_, std::move(error));
}

MemoryRange::MemoryRange(const Array& array) : MemoryRange(array.data(), array.size_bytes()) {
  if (array.contiguous() || array.count() == 0) return;
  end = begin + size_bytes(array.type());
  const std::vector<int64_t> shape = array.shape();
  const std::vector<int64_t> strides = array.strides_bytes();
  for (size_t i = 0; i < shape.size(); ++i) {
    (strides[i] < 0 ? begin : end) += static_cast<uintptr_t>((shape[i] - 1) * strides[i]);
  }
}

Engine::Engine(Pool& pool, EngineOptions options)
    : scheduler_(detail::Scheduler::create(pool, std::move(options))),
      own_stream_(make_stream("default", StreamOrder::concurrent)) {}

Engine::~Engine() { scheduler_->shutdown(/*interruptible=*/false); }

Stream Engine::make_stream(std::string name, StreamOrder order) {
  return scheduler_->make_stream(std::move(name), order);
}

void Engine::submit(Instruction instruction) { submit(std::span(&instruction, 1)); }

void Engine::submit(std::span<Instruction> instructions) {
  scheduler_->submit(instructions, own_stream_, /*after_all=*/false);
}

void Engine::submit_after_all(Instruction instruction) {
  scheduler_->submit({&instruction, 1}, own_stream_, /*after_all=*/true);
}

void Engine::wait(Seconds timeout) { scheduler_->wait(timeout); }

std::string Engine::stall_report() const { return scheduler_->stall_report(); }

void Engine::shutdown() { scheduler_->shutdown(/*interruptible=*/true); }

}  // namespace plait
