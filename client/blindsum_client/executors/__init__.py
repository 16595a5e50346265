"""Computing a site's answer to a query from its data. This runs in the worker."""
