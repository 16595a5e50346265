"""What the parties of a vertical job say to each other. Nothing here has sockets or storage."""
