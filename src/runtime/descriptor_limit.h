#pragma once

namespace plait {

// Raises the soft limit on descriptors to what connections with that many ranks need.
void allow_descriptors_for(int ranks);

}  // namespace plait
