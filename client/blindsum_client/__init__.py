"""What runs at a site: the daemon, its policy, ledger and gate, and the worker."""
