#include <thread>

#include "engine/fixture.h"
#include "engine/scheduler.h"

namespace plait {
namespace {

using detail::Overtakable;
using std::chrono::milliseconds;

class CallbackStream : public EngineTest {
 protected:
  Stream callbacks = detail::Scheduler::of(engine).make_overtakable_stream("callbacks");
};

TEST_F(CallbackStream, ABodyThatSleepsIsOvertakenIfItAllowsThatAndTheRestKeepTheirOrder) {
  std::atomic<bool> released{false};
  std::vector<int> order;
  engine.submit({.stream = callbacks, .run = [&] {
                   const Overtakable overtakable(milliseconds(5));
                   released.wait(false);
                   order.push_back(3);
                 }});
  for (const int i : {0, 1, 2}) {
    engine.submit({.stream = callbacks, .run = [&, i] { order.push_back(i); }});
  }
  engine.submit({.stream = callbacks, .run = [&] {
                   released = true;
                   released.notify_one();
                 }});
  engine.wait(Seconds(60));
  EXPECT_THAT(order, testing::ElementsAre(0, 1, 2, 3));
}

TEST_F(CallbackStream, OtherBodiesKeepTheirPlaceHoweverLongTheySleep) {
  for (const bool allows : {false, true}) {
    const Stream& chosen = allows ? stream : callbacks;
    std::vector<int> order;
    engine.submit({.stream = chosen, .run = [&] {
                     const Overtakable overtakable(allows ? Duration::zero() : Duration::max());
                     std::this_thread::sleep_for(milliseconds(30));
                     order.push_back(0);
                   }});
    engine.submit({.stream = chosen, .run = [&] { order.push_back(1); }});
    engine.wait();
    EXPECT_THAT(order, testing::ElementsAre(0, 1));
  }
}

}  // namespace
}  // namespace plait
