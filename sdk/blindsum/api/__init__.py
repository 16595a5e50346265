"""The study lead's Python interface. It returns values and raises errors, and prints nothing."""

import logging
import os

# gRPC's own log lines would repeat, in its words, what our errors say.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
logging.getLogger("blindsum").addHandler(logging.NullHandler())
