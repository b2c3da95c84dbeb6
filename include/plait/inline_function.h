#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

namespace plait {

// A move-only std::function<void(Args...)> that holds up to 56 bytes of captures without
// allocating.
template <typename... Args>
class InlineFunction {
 public:
  static constexpr size_t kInlineBytes = 56;

  InlineFunction() {}  // NOLINT(modernize-use-equals-default): `{}` must not zero the storage.

  template <typename Body>
    requires(!std::is_same_v<Body, InlineFunction> && std::is_invocable_v<Body&, Args...>)
  // NOLINTNEXTLINE(google-explicit-constructor): callers pass lambdas.
  InlineFunction(Body body) {
    if constexpr (std::is_pointer_v<Body> || requires { body.operator bool(); }) {
      if (!body) return;
    }
    if constexpr (sizeof(Body) <= kInlineBytes && alignof(Body) <= alignof(void*) &&
                  std::is_nothrow_move_constructible_v<Body>) {
      hold(std::move(body));
    } else {
      hold([boxed = std::make_unique<Body>(std::move(body))](Args... args) {
        (*boxed)(std::move(args)...);
      });
    }
  }

  InlineFunction(InlineFunction&& other) noexcept { take(other); }
  InlineFunction& operator=(InlineFunction&& other) noexcept {
    if (this != &other) {
      reset();
      take(other);
    }
    return *this;
  }
  ~InlineFunction() { reset(); }

  explicit operator bool() const { return methods_ != nullptr; }
  void operator()(Args... args) { methods_->call(storage_.data(), std::move(args)...); }

  void reset() {
    if (methods_ != nullptr) std::exchange(methods_, nullptr)->destroy(storage_.data());
  }

 private:
  struct Methods {
    void (*call)(void* body, Args... args);
    void (*relocate)(void* from, void* to);
    void (*destroy)(void* body);
  };

  template <typename Body>
  void hold(Body body) {
    static constexpr Methods kMethods{
        // NOLINTNEXTLINE(performance-unnecessary-value-param): other bodies move from them.
        [](void* held, Args... args) { (*static_cast<Body*>(held))(std::move(args)...); },
        [](void* from, void* to) {
          new (to) Body(std::move(*static_cast<Body*>(from)));
          std::destroy_at(static_cast<Body*>(from));
        },
        [](void* held) { std::destroy_at(static_cast<Body*>(held)); }};
    new (storage_.data()) Body(std::move(body));
    methods_ = &kMethods;
  }

  void take(InlineFunction& other) {
    if (other.methods_ == nullptr) return;
    methods_ = std::exchange(other.methods_, nullptr);
    methods_->relocate(other.storage_.data(), storage_.data());
  }

  const Methods* methods_ = nullptr;
  alignas(void*) std::array<std::byte, kInlineBytes> storage_;
};

}  // namespace plait
