#include "base/trace.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

namespace plait {
namespace {

using Json = nlohmann::json;

Json parse_events(const std::string& events) { return Json::parse("[" + events + "null]"); }

TEST(Trace, WritesAnyTextAsJsonAndMovesOverlappingSpansApart) {
  using std::chrono::nanoseconds;
  Trace trace(4);
  const Time start = std::chrono::steady_clock::now();
  trace.record("call", "a \"b\"\n", start, start + nanoseconds(2500), "x\xffy", "group");
  trace.record("call", "c", start + nanoseconds(1000), start + nanoseconds(4000), {}, "group");
  const Trace::Layout layout = trace.take();

  const Json spans = parse_events(layout.spans_json(3, 10));
  EXPECT_EQ(spans[0]["name"], "a \"b\"\n");
  EXPECT_EQ(spans[0]["args"]["detail"], "x\uFFFDy");
  EXPECT_EQ(spans[0]["pid"], 3);
  EXPECT_EQ(spans[0]["dur"], 2.5);
  EXPECT_EQ(spans[1]["ts"].get<double>() - spans[0]["ts"].get<double>(), 1.0);
  EXPECT_EQ(spans[0]["tid"], 10);
  EXPECT_EQ(spans[1]["tid"], 11);

  const Json names = parse_events(layout.names_json(3, "rank 3", 10));
  EXPECT_EQ(names[0]["args"]["name"], "rank 3");
  EXPECT_EQ(names[2]["args"]["name"], "group");
}

TEST(Trace, ACopyHasTheLatestEventsAndLeavesTheTrace) {
  Trace trace(3);
  Time time = std::chrono::steady_clock::now();
  for (const char* name : {"a", "b", "c", "d"}) {
    time += kTick;
    trace.record("call", name, time, time);
  }
  const auto names = [](const Trace::Layout& layout) {
    std::string text;
    for (const Json& span : parse_events(layout.spans_json(0, 1))) {
      if (!span.is_null()) text += span["name"].get<std::string>();
    }
    return text;
  };
  const Trace::Event more{"wait", "e", "", "waits", 0, time + kTick, time + kTick};
  EXPECT_EQ(names(trace.copy(2, {more})), "cde");
  EXPECT_EQ(names(trace.copy(9)), "bcd");
  EXPECT_EQ(names(trace.take({more})), "bcde");
  EXPECT_EQ(names(trace.copy(9)), "");
}

}  // namespace
}  // namespace plait
