"""How a long-running process behaves: its log, threads, signals, memory and open files."""
