"""The `blindsum` command and the simulator: the only code that imports both sides."""
