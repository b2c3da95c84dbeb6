// The benchmark's Library interface on Plait.

#include <stdexcept>

#include "library.h"
#include "plait/plait.h"

namespace plait::bench {
namespace {

Array view(const Call& call, void* data, size_t parts = 1) {
  return {data, call.count * parts,
          call.type == Type::float32 ? DataType::float32 : DataType::bfloat16};
}

class PlaitLibrary final : public Library {
 public:
  int size() const override { return size_; }
  void barrier() override { world_.barrier(); }

  void collective(const Call& call) override {
    const CallOptions options = {.key = call.keyed ? "gradients/3" : ""};
    const Array input = view(call, call.input);
    const Array output = view(call, call.output);
    const auto parts = [&](void* data) { return data ? Parts(view(call, data, size_)) : Parts(); };
    switch (call.op) {
      case Op::all_reduce:
        world_.all_reduce(input, ReduceOp::sum, options);
        break;
      case Op::reduce:
        world_.reduce(input, kRoot, ReduceOp::sum, options);
        break;
      case Op::broadcast:
        world_.broadcast(input, kRoot, options);
        break;
      case Op::all_gather:
        world_.all_gather(parts(call.output), input, options);
        break;
      case Op::gather:
        world_.gather(parts(call.output), input, kRoot, options);
        break;
      case Op::scatter:
        world_.scatter(output, parts(call.input), kRoot, options);
        break;
      case Op::reduce_scatter:
        world_.reduce_scatter(output, parts(call.input), ReduceOp::sum, options);
        break;
      case Op::all_to_all:
        world_.all_to_all(parts(call.output), parts(call.input), options);
        break;
      default:
        throw std::logic_error("not a collective with data");
    }
  }

  void send(const Call& call, int peer) override { world_.send(view(call, call.input), peer); }
  void receive(const Call& call, int peer) override { world_.recv(view(call, call.output), peer); }

  std::shared_ptr<void> form_subgroup() override {
    return std::make_shared<Group>(world_.subgroup(world_.members()));
  }

  std::shared_ptr<void> allocate_shared(size_t size_bytes) override {
    const Array array = context_.empty({static_cast<int64_t>(size_bytes)}, DataType::uint8);
    return {array.owner(), array.data()};
  }

 private:
  Context context_;
  Group world_ = context_.world();
  int size_ = world_.size();
};

}  // namespace

const char* const kRankVariable = "RANK";

std::unique_ptr<Library> start_library() { return std::make_unique<PlaitLibrary>(); }

}  // namespace plait::bench
