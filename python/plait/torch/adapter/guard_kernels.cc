// The guard's way to see every call of every backend: a boxed kernel for each c10d operator on the
// BackendSelect key. Every call passes that key, also in inference mode and from C++, after
// autograd and tracing and just before the backend. The kernels stay for the life of the process.

#include "guard_kernels.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "guard_call.h"
#include "guard_work.h"
#include "interpreter.h"

namespace plait::adapter {
namespace {

thread_local std::optional<std::vector<GuardedWork::Call>> open_batch;
thread_local bool is_suspended = false;

// It does not ask a device, since that takes a call of its driver.
bool has_succeeded(c10d::Work& work, c10::Device device) {
  return device.is_cpu() && work.isCompleted() && !work.exception();
}

class GuardKernel final : public c10::OperatorKernel {
 public:
  GuardKernel(OperatorReader reader, const c10::FunctionSchema& schema)
      : reader_(reader),
        argument_count_(schema.arguments().size()),
        returns_work_(!schema.returns().empty()) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  c10::Stack* stack) const {
    constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                         c10::DispatchKey::BackendSelect);
    const OperatorReader::Arguments arguments = torch::jit::last(*stack, argument_count_);
    std::optional<GuardedWork::Call> call = record(arguments);
    if (!call) return op.redispatchBoxed(keys & kBelow, stack);

    GuardSession& session = *call->session;
    const bool is_asynchronous = reader_.is_asynchronous(arguments);
    // A launch can block too: NCCL connects on first use, and a monitored barrier has no Work.
    std::optional<BackendWait> blocked(std::in_place, session, call->record, !returns_work_);
    try {
      op.redispatchBoxed(keys & kBelow, stack);
    } catch (...) {
      blocked.reset();
      std::rethrow_exception(session.explain(call->record, guard::Stage::launch));
    }
    blocked.reset();

    if (open_batch) return open_batch->push_back(std::move(*call));  // Its Work is a placeholder.
    auto work = returns_work_ ? unbox<c10d::Work>(stack->back()) : nullptr;
    if (!is_asynchronous && (!work || has_succeeded(*work, call->device))) {
      call->complete();  // As NCCL's blocking calls, which have no Work.
    } else if (!work) {
      call->complete_unseen();  // In a batch that C++ code has begun.
    } else {
      auto guarded = c10::make_intrusive<GuardedWork>(std::move(work), std::move(*call));
      stack->back().toObjectRef().setSlot(0, c10::IValue::make_capsule(std::move(guarded)));
    }
  }

 private:
  // Nothing for a call that the guard does not watch, or that no backend will take.
  std::optional<GuardedWork::Call> record(OperatorReader::Arguments arguments) const {
    std::shared_ptr<GuardSession> session = is_suspended ? nullptr : GuardSession::current();
    const std::optional<c10::Device> device = session ? reader_.device(arguments) : std::nullopt;
    if (!device) return std::nullopt;
    const GuardSession::Target target = session->target(reader_.group(arguments), device->type());
    if (!target.group) return std::nullopt;
    guard::Call call = reader_.call(arguments, target.member, target.size);
    const bool is_from_any =
        call.operation == guard::Operation::recv && call.peer == guard::kAnyMember;
    const bool is_transfer = call.operation >= guard::Operation::send;
    if (is_transfer && !is_from_any && (call.peer < 0 || call.peer >= target.size))
      return std::nullopt;
    call.on_device = !device->is_cpu();
    if (target.ignores_tags) call.tag = 0;
    const WithoutGil unlocked;
    guard::RecordPtr record = GuardSession::raising(
        [&] { return session->guard().record(target.group, std::move(call), is_in_backward()); });
    return GuardedWork::Call{std::move(session), std::move(record), *device, is_from_any};
  }

  const OperatorReader reader_;
  const size_t argument_count_;
  const bool returns_work_;
};

}  // namespace

void begin_batch() { open_batch.emplace(); }

c10::intrusive_ptr<c10d::Work> end_batch(c10d::Work* work) {
  std::vector calls =
      std::exchange(open_batch, std::nullopt).value_or(std::vector<GuardedWork::Call>());
  if (calls.empty() || work == nullptr) {
    for (const GuardedWork::Call& call : calls) call.complete();
    return nullptr;
  }
  GuardedWork::Call last = std::move(calls.back());
  calls.pop_back();
  return c10::make_intrusive<GuardedWork>(c10::intrusive_ptr<c10d::Work>::reclaim_copy(work),
                                          std::move(last), std::move(calls));
}

void suspend_guard(bool suspend) { is_suspended = suspend; }

std::vector<std::string> install_guard_kernels() {
  static auto& library = *new torch::Library(torch::Library::IMPL, "c10d",
                                             c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::vector<std::string> unknown;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || !op->schema().argumentIndexWithName("process_group")) continue;
    if (const std::optional<OperatorReader> reader = OperatorReader::of(op->schema())) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunctor(
                       std::make_unique<GuardKernel>(*reader, op->schema())));
    } else {
      unknown.push_back(name.name);
    }
  }
  return unknown;
}

}  // namespace plait::adapter
