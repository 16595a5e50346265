"""What bounds all that leaves a site: the gate, its noise, and the ledger that it charges."""
