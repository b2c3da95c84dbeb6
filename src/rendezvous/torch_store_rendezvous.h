#pragma once

#include <utility>

#include "rendezvous/rendezvous.h"

namespace plait {

// Carries rank 0's BootstrapInfo (in errors, the ticket) through the key-value store of torchrun's
// agent, as a minimal client of torch.distributed.TCPStore. A request is one byte and its
// arguments; a text is its length in 8 bytes and then its bytes. Only the thread that starts the
// job uses this object, so it has no lock.
class TorchStoreRendezvous final : public Rendezvous {
 public:
  TorchStoreRendezvous(BootstrapWaiter& waiter, HostPort store, std::string key)
      : waiter_(waiter),
        store_(std::move(store)),
        key_(std::move(key)),
        label_(str_format("torchrun's store at {}:{}", store_.host, store_.port)) {}

  void publish(const std::string& info) override {
    send(raw(kSet) + text(key_) + text(info));
    if (!has_key()) throw Error("cannot start the job: " + label_ + " did not keep the ticket");
  }

  std::optional<std::string> try_fetch(std::string& detail) override {
    detail = "it has not written to " + label_;
    if (!has_key()) return std::nullopt;
    send(raw(kGet) + text(key_));
    const std::string length = receive(sizeof(uint64_t));
    const auto size_bytes = Reader(std::as_bytes(std::span(length))).get<uint64_t>();
    if (size_bytes > BootstrapInfo::kMaxBytes) {
      throw Error("cannot start the job: " + label_ + " holds no ticket under " + quote(key_));
    }
    return receive(size_bytes);
  }

  bool may_be_stale() const override { return true; }

 private:
  enum Request : char { kValidate = 0, kSet = 1, kGet = 3, kCheck = 5 };
  static constexpr char kReady = 0;
  static constexpr uint32_t kValidationMagic = 0x3C85F7CE;

  template <Plain T>
  static std::string raw(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof(value)};
  }
  static std::string text(const std::string& text) { return raw<uint64_t>(text.size()) + text; }

  bool has_key() {
    send(raw(kCheck) + raw<uint64_t>(1) + text(key_));
    return receive(1)[0] == kReady;
  }

  // Connects on first use.
  void send(const std::string& request) {
    if (!socket_) {
      socket_ = waiter_.connect(store_, label_);
      waiter_.write(socket_.get(), raw(kValidate) + raw(kValidationMagic), label_);
    }
    waiter_.write(socket_.get(), request, label_);
  }

  std::string receive(size_t size_bytes) {
    std::string bytes = waiter_.read(socket_.get(), size_bytes, label_);
    if (bytes.size() == size_bytes) return bytes;
    throw Error("cannot start the job: " + label_ + ": it closed the connection");
  }

  BootstrapWaiter& waiter_;
  const HostPort store_;
  const std::string key_;
  const std::string label_;  // How errors name the store.
  Fd socket_;
};

}  // namespace plait
