#pragma once

// Moves CUDA tensors to and from pinned memory. It goes through c10's interfaces for any device, so
// the adapter builds without a CUDA toolkit. No state.

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <functional>

namespace plait::adapter {

// This thread's current stream.
c10::Stream current_stream(c10::Device device);
// A stream that does not queue behind the model's kernels.
c10::Stream side_stream(c10::Device device);

// An uninitialised, contiguous tensor in pinned memory with the shape and type of `tensor`.
at::Tensor pinned_like(const at::Tensor& tensor);

// The values that `tensor` has after the work now on its current stream, which this waits for.
at::Tensor download(const at::Tensor& tensor);

// Returns an action, for any thread, that copies `pinned` into `tensor`. The copy follows the work
// now on the current stream, which may still use that memory. The action waits for the copy, so
// afterwards every stream sees the values.
std::function<void()> deferred_upload(const at::Tensor& tensor, const at::Tensor& pinned);

}  // namespace plait::adapter
