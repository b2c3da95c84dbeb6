#pragma once

namespace plait {

// A first-in, first-out list, linked through T::next. It neither allocates nor owns its items. It
// has no lock: its holder guards it.
template <typename T>
class IntrusiveQueue {
 public:
  bool empty() const { return front_ == nullptr; }
  T* front() const { return front_; }  // Null if empty.

  void push_back(T& item) {
    item.next = nullptr;
    (empty() ? front_ : back_->next) = &item;
    back_ = &item;
  }
  void push_front(T& item) {
    if (empty()) back_ = &item;
    item.next = front_;
    front_ = &item;
  }
  // The queue must not be empty.
  T& pop_front() {
    T& item = *front_;
    front_ = item.next;
    return item;
  }

 private:
  T* front_ = nullptr;
  T* back_ = nullptr;
};

}  // namespace plait
