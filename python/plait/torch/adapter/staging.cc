// Copies CUDA tensors to and from pinned host memory, where Plait's collectives can reach them. No
// state.

#include "staging.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <memory>

#include "interpreter.h"

namespace plait::adapter {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

c10::Stream side_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type())
      .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

at::Tensor pinned_like(const at::Tensor& tensor) {
  const c10::DeviceGuard device(tensor.device());  // Pinning would start a context on device 0.
  return at::empty(tensor.sizes(), at::TensorOptions(tensor.dtype()).pinned_memory(true));
}

at::Tensor download(const at::Tensor& tensor) {
  const WithoutGil unlocked;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  return pinned_like(tensor).copy_(tensor);
}

std::function<void()> deferred_upload(const at::Tensor& tensor, const at::Tensor& pinned) {
  auto last_use = std::make_shared<c10::Event>(tensor.device().type());
  last_use->record(current_stream(tensor.device()));
  return [tensor, pinned, last_use] {
    const WithoutGil unlocked;
    const c10::StreamGuard stream(side_stream(tensor.device()));
    last_use->block(stream.current_stream());
    tensor.copy_(pinned);
    // Into a tensor that is not contiguous, copy_() ends with a kernel that it does not wait for.
    stream.current_stream().synchronize();
  };
}

}  // namespace plait::adapter
