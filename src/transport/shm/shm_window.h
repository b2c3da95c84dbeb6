#pragma once

#include <memory>
#include <vector>

#include "transport/shm/arena.h"
#include "transport/shm/mapping.h"
#include "transport/shm/neighbour.h"
#include "transport/window.h"

namespace plait {

class ShmWindow final : public Window {
 public:
  // An entry of `others` is null if that process is already lost.
  ShmWindow(Mapping mapping, std::shared_ptr<Arena> arena,
            std::vector<std::shared_ptr<const Neighbour>> others);

  std::byte* data() override { return mapping_.data(); }
  void ring_others(Topics topics) override;
  SharedBuffer locate(const void* data, size_t size_bytes) override;
  std::shared_ptr<std::byte> map(size_t other, const SharedBuffer& buffer) override;
  bool read(size_t other, uint64_t address, std::span<std::byte> to) override;
  void revoke(void* data, size_t size_bytes) override;
  size_t page_bytes() const override;

 private:
  const Mapping mapping_;
  const std::shared_ptr<Arena> arena_;
  const std::vector<std::shared_ptr<const Neighbour>> others_;
};

}  // namespace plait
