import os

# Tests run side by side, and so do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GRPC_VERBOSITY"] = "NONE"
