# A layer below runtime/, unlike the rest of controller/: a request can reach a rank before its
# program has made a Worker, so the runtime creates the mailbox when it starts.
plait_layer(controller/rpc USES cluster kernels SOURCES controller_rpc.cc rpc_message.cc)
