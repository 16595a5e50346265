"""A site's answer to a query that is a function of each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from blindsum_client.executors.interface import Request, WorkError
from blindsum_client.executors.tabular.clipping import clipped_sum, plain_sum, row_width
from blindsum_client.executors.units import BLANK, Padding, Units
from blindsum_common.arrays import Floats, Indices
from blindsum_common.privacy.query import Batch, Block, Parameters, Query
from blindsum_common.settings.privacy import Privacy


@dataclass(frozen=True)
class RowQuery:
    """One query over one site's rows, which `read` gives by index. It must also give `BLANK`."""

    query: Query
    privacy: Privacy
    read: Callable[[Indices], Batch]
    width: int = 0  # Of a row's vector in memory. See `measured`.

    def measured(self, given: Parameters) -> "RowQuery":
        """Find the width on a blank row, so that how rows are batched depends on none of them."""
        return replace(self, width=row_width(self._vectors(np.array([BLANK]), given)))

    def answer(
        self, units: Units, request: Request, given: Parameters, persons: Callable[[], Indices]
    ) -> Floats:
        """The site's vector. `persons` gives the number of rows of each person among the units."""
        query = self.query
        if self.privacy.per_example:
            total = self.clipped_sum(units, query.sample_rate or 1.0, request, given)
        elif (
            self.privacy.unit == "site" or query.update
        ):  # Then a site counts as one, or by weight.
            total = self.mean(units.examples, given)
        else:
            total = self._sum(units.examples, given)
        if query.per_site is None:
            return total
        # The sizes are exact, so a guarantee for each record or person cannot let them in.
        sizes = np.empty(0, np.int64) if self.privacy.per_example else persons()
        return query.per_site(total, sizes, given)

    def clipped_sum(self, units: Units, rate: float, request: Request, given: Parameters) -> Floats:
        """The sum over a fresh Poisson sample of units, each clipped, and padded as requested."""
        segments = self.query.clipped_to(given)
        if not all(0 < segment.l2_sensitivity < np.inf for segment in segments):
            raise WorkError("crash", "Record and person privacy need a finite sensitivity.")
        each = self.privacy.rows_per_person if self.privacy.unit == "person" else 1
        sample = units.sample(rate, Padding(request.padded_units, each))
        return clipped_sum(
            lambda indices: self._vectors(indices, given),
            sample,
            segments,
            self.width,
            mean=self.query.per_person == "mean",
        )

    def mean(self, examples: Indices, given: Parameters) -> Floats:
        return self._sum(examples, given) / max(len(examples), 1)

    def _sum(self, examples: Indices, given: Parameters) -> Floats:
        length = sum(segment.length for segment in self.query.clipped_to(given))
        return plain_sum(
            lambda indices: self._vectors(indices, given), examples, length, self.width
        )

    def _vectors(self, indices: Indices, given: Parameters) -> Sequence[Block]:
        if self.query.per_row is None:
            raise WorkError("crash", f"The query {self.query.name!r} needs a torch task.")
        return self.query.per_row(self.read(indices), given)
