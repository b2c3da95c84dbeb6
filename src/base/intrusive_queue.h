#pragma once

namespace plait {

// A first-in, first-out list, linked through T::next. It never allocates.
template <typename T>
class Queue {
 public:
  bool empty() const { return front_ == nullptr; }
  T* front() const { return front_; }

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
