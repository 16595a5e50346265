"""Private sums: their arithmetic and protocols, with no sockets, clocks or storage."""
