"""The process that holds torch, the data and the user's code, and the daemon's handle on it."""
