# The simulator, for any test to link. docs/testing.md describes it.
add_library(plait_simulator STATIC
  call_checker.cc controller_program.cc faults.cc job.cc network.cc plans.cc process.cc scenario.cc
  sync_program.cc timeline.cc)
target_include_directories(plait_simulator PUBLIC "${PROJECT_SOURCE_DIR}/tests/cpp")
target_link_libraries(plait_simulator PUBLIC plait_controller PRIVATE plait_warnings)

plait_test(simulator ONE_THREAD growing_job.cc growth_test.cc mismatch_test.cc scale_test.cc
           simulator_test.cc status_relay_test.cc)

plait_test(tables ONE_THREAD tables_checks.cc tables_disk.cc tables_member.cc tables_reference.cc
           tables_scenario.cc tables_script.cc tables_test.cc tables_worker.cc USES ps simulator)
