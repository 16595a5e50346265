"""What the coordinator, the sites and the SDK all use. It imports none of them, and no torch."""
