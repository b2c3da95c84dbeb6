#pragma once

// Macros for the differences between PyTorch's versions.

#include <torch/headeronly/version.h>

#define PLAIT_TORCH_SINCE(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

// Marks a method that PyTorch added, or gave this name, in 2.14.
#if PLAIT_TORCH_SINCE(2, 14)
#define PLAIT_OVERRIDE_SINCE_2_14 override
#else
#define PLAIT_OVERRIDE_SINCE_2_14
#endif
