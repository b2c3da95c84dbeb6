plait_test(ps checkpoint_test.cc ps_test.cc rows_test.cc)
