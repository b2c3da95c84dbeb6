#pragma once

#include <atomic>
#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/failure.h"
#include "cluster/messenger.h"
#include "runtime/parcel.h"

namespace plait {

// An order that the controller has issued. The loop's lock guards it, but `results` never changes
// once all have answered.
struct Receipt {
  uint64_t number = 0;
  std::string name;
  std::vector<Rank> ranks;
  std::vector<Values> results;
  std::vector<bool> answered;

  std::optional<Failure> loss;  // A rank is gone, or the context has closed.
  std::vector<Rank> failed;
  std::string failed_instruction;  // These two are from the first that failed.
  std::string failure_text;
  bool reported = false;

  // Release: those who wait acquire them.
  std::atomic<size_t> unanswered{0};
  std::atomic<bool> troubled{false};

  bool all_answered() const { return unanswered.load(std::memory_order_acquire) == 0; }
  bool done() const { return all_answered() || troubled.load(std::memory_order_acquire); }
  // Null unless it is troubled.
  std::exception_ptr error() const;
};

// The messages of a single controller: orders from rank 0, and an answer to each, in order. They
// belong to no group, so a worker may idle for ever and the loss of one spares the others.
// Runs under the loop's lock.
class Orders final : private Messenger::Mailbox, private Loop::Client {
 public:
  enum class Role : uint8_t { none, controller, worker };
  static constexpr Rank kController = 0;

  explicit Orders(Messenger& messenger);
  ~Orders() override;

  // Needs no lock.
  Role role() const { return role_.load(std::memory_order_relaxed); }
  void set_role(Role role);
  // Fails all that is pending, and all that follows.
  void cancel(const Failure& failure);

  // The controller's side.

  std::vector<Rank> all_workers() const;
  bool has_issued() const { return issued_ != 0; }
  std::shared_ptr<Receipt> issue(std::string name, const Parcel& parcel, std::vector<Rank> ranks);
  // Those of `ranks` that are at their high water mark.
  std::vector<Rank> full(const std::vector<Rank>& ranks) const;
  // Changes whenever a worker gets room. Needs no lock.
  uint64_t room_news() const { return room_news_.load(std::memory_order_acquire); }
  // Of the oldest troubled receipt that has not been reported. Forgets the others.
  std::exception_ptr take_failure();
  // The controller's wait for an order's answers, or for `late` workers that have a backlog.
  WaitReport describe_wait(const Receipt& receipt) const;
  WaitReport describe_wait(const std::string& name, std::vector<Rank> late) const;

  // A worker's side.

  // Whether there is an order or an ending. Needs no lock.
  bool has_news() const { return has_news_.load(std::memory_order_acquire); }
  // Why no further order will come. Orders that came before are dropped unless it is `intended`.
  struct Ending {
    Failure failure;
    bool intended;
  };
  const std::optional<Ending>& ending() const { return ending_; }
  std::optional<Parcel::Contents> take_order();
  void answer(const Parcel& parcel) { post(kController, parcel); }
  // Whether all parcels have left. Needs no lock.
  bool flushed() const { return flushed_.load(std::memory_order_acquire); }

 private:
  struct Stream {
    std::deque<Parcel> parcels;
    size_t moved_bytes = 0;  // Of the first.
  };
  struct Backlog {
    struct Entry {
      std::shared_ptr<Receipt> receipt;
      size_t index;
      size_t size_bytes;
    };
    std::deque<Entry> entries;
    size_t size_bytes = 0;
    bool full = false;
  };

  void on_message(Rank sender, MessageKind kind, Reader& body) override;
  void on_departures(std::span<const Rank> ranks) override;
  bool poll() override;
  Topics topics() const override;

  void post(Rank to, const Parcel& parcel);
  void on_answer(Rank worker, Parcel::Contents answer);
  void settle_oldest(Rank worker);
  void lose(Rank worker, const Failure& failure);
  void note_trouble(const std::shared_ptr<Receipt>& receipt);
  std::optional<Failure> loss_of(Rank rank) const;

  Messenger& messenger_;
  std::atomic<Role> role_{Role::none};
  std::optional<Failure> cancelled_;
  std::map<Rank, Stream> outgoing_;
  std::map<Rank, Stream> incoming_;
  std::atomic<bool> flushed_{true};

  uint64_t issued_ = 0;
  std::map<Rank, Backlog> backlogs_;  // None is empty.
  std::atomic<uint64_t> room_news_{0};
  std::vector<std::shared_ptr<Receipt>> troubled_;

  std::deque<Parcel::Contents> orders_;
  std::optional<Ending> ending_;
  std::atomic<bool> has_news_{false};
};

}  // namespace plait
