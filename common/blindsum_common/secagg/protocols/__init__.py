"""The protocols of secure aggregation, which hide each site's vector in a sum.

Start with `masking`, the default, which opens with the theory of operation. `all_or_nothing` is its
short form under DP. `aggregator` and `client` define the interface of the two sides, and `registry`
finds them for a job. `relaying` runs the two other protocols, `sharing` and `homomorphic`. The
protocols are put together from the parts in `sealing`, `agreement` and `uploads`. Nothing here
touches a socket or a clock.
"""
