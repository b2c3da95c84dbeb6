#pragma once

#include <mutex>

// Locks that clang's -Wthread-safety can follow, and its annotations. Other compilers ignore them.
// They are installed for the PyTorch adapter, which ships as source, and are not part of the API.

#if defined(__clang__)
#define PLAIT_THREAD_ANNOTATION(annotation) __attribute__((annotation))
#else
#define PLAIT_THREAD_ANNOTATION(annotation)
#endif

// On a class: it is a lock, or it holds one while it lives.
#define PLAIT_CAPABILITY(kind) PLAIT_THREAD_ANNOTATION(capability(kind))
#define PLAIT_SCOPED_CAPABILITY PLAIT_THREAD_ANNOTATION(scoped_lockable)

// On a variable: using it, or what it points to, needs the lock.
#define PLAIT_GUARDED_BY(lock) PLAIT_THREAD_ANNOTATION(guarded_by(lock))
#define PLAIT_PT_GUARDED_BY(lock) PLAIT_THREAD_ANNOTATION(pt_guarded_by(lock))

// On a function: its caller must hold the lock, or must not.
#define PLAIT_REQUIRES(...) PLAIT_THREAD_ANNOTATION(requires_capability(__VA_ARGS__))
#define PLAIT_EXCLUDES(...) PLAIT_THREAD_ANNOTATION(locks_excluded(__VA_ARGS__))

// On a function: it returns with the lock taken, or released.
#define PLAIT_ACQUIRE(...) PLAIT_THREAD_ANNOTATION(acquire_capability(__VA_ARGS__))
#define PLAIT_TRY_ACQUIRE(...) PLAIT_THREAD_ANNOTATION(try_acquire_capability(__VA_ARGS__))
#define PLAIT_RELEASE(...) PLAIT_THREAD_ANNOTATION(release_capability(__VA_ARGS__))

// On a function: the lock is known to be held once it returns; it returns the lock.
#define PLAIT_ASSERT_CAPABILITY(...) PLAIT_THREAD_ANNOTATION(assert_capability(__VA_ARGS__))
#define PLAIT_RETURN_CAPABILITY(lock) PLAIT_THREAD_ANNOTATION(lock_returned(lock))

// On a function that the analysis cannot follow. Say why in a comment.
#define PLAIT_NO_THREAD_SAFETY_ANALYSIS PLAIT_THREAD_ANNOTATION(no_thread_safety_analysis)

namespace plait {

class PLAIT_CAPABILITY("mutex") Mutex {
 public:
  void lock() PLAIT_ACQUIRE() { mutex_.lock(); }
  [[nodiscard]] bool try_lock() PLAIT_TRY_ACQUIRE(true) { return mutex_.try_lock(); }
  void unlock() PLAIT_RELEASE() { mutex_.unlock(); }

  // Tells the analysis that the lock is held, in a lambda that it cannot follow. Checks nothing.
  void assume_held() const PLAIT_ASSERT_CAPABILITY() {}

 private:
  std::mutex mutex_;
};

// Holds a Mutex or another annotated lock until its scope ends, except between unlock() and lock().
template <typename Lockable>
class PLAIT_SCOPED_CAPABILITY ScopedLock {
 public:
  explicit ScopedLock(Lockable& lockable) PLAIT_ACQUIRE(lockable) : lockable_(lockable) {
    lockable_.lock();
  }
  ScopedLock(const ScopedLock&) = delete;
  ScopedLock& operator=(const ScopedLock&) = delete;
  ~ScopedLock() PLAIT_RELEASE() {
    if (held_) lockable_.unlock();
  }

  void lock() PLAIT_ACQUIRE() {
    lockable_.lock();
    held_ = true;
  }
  void unlock() PLAIT_RELEASE() {
    held_ = false;
    lockable_.unlock();
  }

 private:
  Lockable& lockable_;
  bool held_ = true;
};

}  // namespace plait
