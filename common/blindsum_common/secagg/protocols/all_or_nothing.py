"""Masking for a sum that needs every site of its roster, in one round trip.

The server sends the plan, and each client answers with its vector under its pair masks, which
cancel in the sum of all the uploads. `masking` has the threshold form, which survives dropouts.

* A pair's mask is derived from the secret of their two job keys and the plan's hash. A client joins
  one plan for each sum number, so no mask serves twice.
* No share of any key is dealt, and a client refuses every later instruction. So claiming that a
  site has dropped out gains the server nothing. Unless every honest client of the roster uploads
  under the very same plan, any sum of uploads still holds a mask between two honest clients.
* The one total that can be opened therefore has the noise of all n - c honest clients, and each
  adds a smaller share than in the threshold form. The plan names the form, so clients that were
  told different forms have different masks.
* A dropout wastes the others' release. The repeat is a new sum, which they pay for, with a fresh
  sample and fresh noise. Without that noise the server could hold one upload back, repeat the sum
  without its sender, and subtract the two totals. So this form is refused without DP.
  Where the worker adds the noise, as in local DP-SGD, each run has the whole of it afresh.
"""

from blindsum_common.arrays import Array
from blindsum_common.membership.identity import Identity
from blindsum_common.secagg.keys import JobKeys
from blindsum_common.secagg.protocols.aggregator import Aggregator, Spool
from blindsum_common.secagg.protocols.client import SecAggClient
from blindsum_common.secagg.protocols.masks import apply_masks, pair_mask
from blindsum_common.v1.sum_pb2 import Plan


class AllOrNothingClient(SecAggClient):
    """A site's side of the sum. It may upload at once, and answers nothing else."""

    def __init__(self, plan: Plan, plan_hash: bytes, keys: JobKeys, identity: Identity) -> None:
        super().__init__(plan)
        peers = (peer for peer in plan.roster if peer.site != identity.name)
        self._masks = [pair_mask(plan_hash, keys.public, it, keys.secret_with(it)) for it in peers]

    def _hide(self, integers: Array) -> bytes:
        apply_masks(self._masks, integers)
        return integers.tobytes()


class AllOrNothingAggregator(Aggregator):
    """The server's side of the sum. It keeps no copy of an upload, since none is ever taken out."""

    def __init__(self, plan: Plan, spool: Spool) -> None:
        super().__init__(plan, None)

    def drop(self, site: str, why: str) -> None:
        """End the sum, unless the site's whole upload is in and so it is no longer needed."""
        if site in self.waiting:
            super().drop(site, why)
