#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <future>
#include <thread>
#include <vector>

#include "plait/context.h"
#include "plait/error.h"

namespace plait {

// Runs `body(0)` to `body(count - 1)`, each on a thread of its own.
inline void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([&body, index] {
      try {
        body(index);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "thread " << index << ": " << error.what();
      }
    });
  }
}

// Runs a job whose ranks are threads. `body` gets the only handle to its rank's context.
inline void run_ranks(int size, const std::function<void(Context)>& body,
                      const ContextOptions& common = {}) {
  std::promise<std::string> bootstrap_info;
  const std::shared_future<std::string> sent = bootstrap_info.get_future();
  on_threads(size, [&](Rank rank) {
    ContextOptions options = common;
    options.rank = rank;
    options.size = size;
    options.timeout = Seconds(60);
    options.broadcast = [&bootstrap_info, sent, rank](const std::string& own) {
      if (rank == 0) bootstrap_info.set_value(own);
      return sent.get();
    };
    body(Context(std::move(options)));
  });
}

// The same for a `body` that needs only the world.
inline void on_ranks(int size, const std::function<void(const Group&)>& body) {
  run_ranks(size, [&](const Context& context) { body(context.world()); });
}

}  // namespace plait
