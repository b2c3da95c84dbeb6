#pragma once

// The public API, except for plait/pipeline.h and the parameter server's plait/ps*.h.

#include "plait/array.h"
#include "plait/context.h"
#include "plait/controller.h"
#include "plait/engine.h"
#include "plait/error.h"
#include "plait/features.h"
#include "plait/group.h"
#include "plait/pool.h"
#include "plait/types.h"
#include "plait/work.h"
