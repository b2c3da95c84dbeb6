// The benchmark's Library interface on MPI. run.py compiles it once for each MPI.

#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <climits>
#include <exception>
#include <stdexcept>

#include "library.h"

namespace plait::bench {
namespace {

int float_count(const Call& call) {
  if (call.type != Type::float32 || call.keyed || call.count > INT_MAX) {
    throw std::invalid_argument("MPI takes only float32, without keys, in counts below 2^31");
  }
  return static_cast<int>(call.count);
}

// MPI's default error handler ends the job, so no result needs a check.
class MpiLibrary final : public Library {
 public:
  MpiLibrary() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(world_, &rank_);
    MPI_Comm_size(world_, &size_);
    MPI_Comm_group(world_, &members_);
  }

  ~MpiLibrary() override {
    if (std::uncaught_exceptions() > 0) return;  // MPI_Finalize would wait for the other ranks.
    MPI_Group_free(&members_);
    MPI_Finalize();
  }

  int size() const override { return size_; }
  void barrier() override { MPI_Barrier(world_); }

  void collective(const Call& call) override {
    const int count = float_count(call);
    void* const input = call.input;
    void* const output = call.output;
    switch (call.op) {
      case Op::all_reduce:
        MPI_Allreduce(MPI_IN_PLACE, input, count, MPI_FLOAT, MPI_SUM, world_);
        break;
      case Op::reduce:
        MPI_Reduce(rank_ == kRoot ? MPI_IN_PLACE : input, rank_ == kRoot ? input : nullptr, count,
                   MPI_FLOAT, MPI_SUM, kRoot, world_);
        break;
      case Op::broadcast:
        MPI_Bcast(input, count, MPI_FLOAT, kRoot, world_);
        break;
      case Op::all_gather:
        MPI_Allgather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, world_);
        break;
      case Op::gather:
        MPI_Gather(input, count, MPI_FLOAT, output, count, MPI_FLOAT, kRoot, world_);
        break;
      case Op::scatter:
        MPI_Scatter(input, count, MPI_FLOAT, output, count, MPI_FLOAT, kRoot, world_);
        break;
      case Op::reduce_scatter:
        MPI_Reduce_scatter_block(input, output, count, MPI_FLOAT, MPI_SUM, world_);
        break;
      case Op::all_to_all:
        MPI_Alltoall(input, count, MPI_FLOAT, output, count, MPI_FLOAT, world_);
        break;
      default:
        throw std::logic_error("not a collective with data");
    }
  }

  void send(const Call& call, int peer) override {
    MPI_Send(call.input, float_count(call), MPI_FLOAT, peer, 0, world_);
  }
  void receive(const Call& call, int peer) override {
    MPI_Recv(call.output, float_count(call), MPI_FLOAT, peer, 0, world_, MPI_STATUS_IGNORE);
  }

  std::shared_ptr<void> form_subgroup() override {
    struct Subgroup {
      ~Subgroup() { MPI_Comm_free(&communicator); }
      MPI_Comm communicator = MPI_COMM_NULL;
    };
    auto subgroup = std::make_shared<Subgroup>();
    MPI_Comm_create_group(world_, members_, 0, &subgroup->communicator);
    return subgroup;
  }

  std::shared_ptr<void> allocate_shared(size_t size_bytes) override {
    void* memory = nullptr;
    MPI_Alloc_mem(static_cast<MPI_Aint>(size_bytes), MPI_INFO_NULL, static_cast<void*>(&memory));
    return {memory, MPI_Free_mem};
  }

 private:
  MPI_Comm world_ = MPI_COMM_WORLD;
  MPI_Group members_ = MPI_GROUP_NULL;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace

#if defined(OPEN_MPI)
const char* const kRankVariable = "OMPI_COMM_WORLD_RANK";
#else
const char* const kRankVariable = "PMI_RANK";
#endif

std::unique_ptr<Library> start_library() { return std::make_unique<MpiLibrary>(); }

}  // namespace plait::bench
