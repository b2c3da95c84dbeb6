plait_test(engine batch_test.cc callback_test.cc engine_test.cc graph_test.cc hazards_test.cc
           lifetime_test.cc)
