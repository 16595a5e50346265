"""The federation's members, and the sessions of the sites that are connected."""
