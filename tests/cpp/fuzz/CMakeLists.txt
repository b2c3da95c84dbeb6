add_library(plait_fuzz STATIC decoders.cc)
target_include_directories(plait_fuzz PUBLIC "${PROJECT_SOURCE_DIR}/tests/cpp")
target_link_libraries(plait_fuzz PUBLIC plait_controller PRIVATE plait_warnings)

plait_test(fuzz ONE_THREAD seeded_test.cc)
