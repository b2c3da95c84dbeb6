plait_test(ps ps_test.cc rows_test.cc)
