"""Grouping the rarer values of a column of many codes, such as diagnoses, by their beginnings."""

import re
from collections import defaultdict
from collections.abc import Sequence

from blindsum.drafting.columns.value_counts import SeenValue, rows_of, share
from blindsum_common.settings.columns import prefix_key
from blindsum_common.tabular.reading.cells import bare

_CODE = re.compile(r"(?=.*[0-9])[a-z0-9][a-z0-9._-]{1,9}")
_LONGEST = 4
# A prefix of several characters needs this share of the rows. Each costs an input, and its noise.
_LEAST_SHARE = 0.01


def are_codes(values: Sequence[SeenValue], units: int) -> bool:
    """Return whether nearly all values are short, have a digit, and recur as IDs would not."""
    coded = [value for value in values if _CODE.fullmatch(_key(value))]
    return share(coded, values) >= 0.9 and len(values) <= min(units, rows_of(values)) / 2


def common_prefixes(rest: Sequence[SeenValue], least: int, rows: int) -> list[str]:
    """Return categories such as `E1*` for the values in `rest`, out of a column of `rows` rows.

    Longer prefixes are taken first, and shorter ones get what is left. Each stands for at least
    `least` rows or people, and for several values, so that none publishes a rare one.
    """
    left = [value for value in rest if _CODE.fullmatch(_key(value))]
    found = []
    for length in range(_LONGEST, 0, -1):
        groups: dict[str, list[SeenValue]] = defaultdict(list)
        for value in left:
            groups[_key(value)[:length]].append(value)
        left = []
        for prefix, members in groups.items():
            units = len({it for value in members for it in value.people}) or rows_of(members)
            is_large = length == 1 or rows_of(members) >= _LEAST_SHARE * rows
            if len(members) > 1 and units >= least and is_large:
                found.append(f"{prefix.upper()}*")
            else:
                left += members
    return sorted(found)


def _key(value: SeenValue) -> str:
    return prefix_key(bare(value.text))
