"""Tables: reading them, and the statistics and models that are computed from their rows."""
