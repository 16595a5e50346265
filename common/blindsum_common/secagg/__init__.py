"""Secure aggregation: the plan of a sum and its arithmetic, with no sockets, clocks or storage."""
