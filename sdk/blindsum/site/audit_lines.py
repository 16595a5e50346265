"""The entries of a site's or a coordinator's audit log, as sentences.

A site's entry has the Renyi divergence of one release. A job's divergences add up within each part
of the data, and the larger sum is converted to the job's epsilon so far, as the ledger does.
"""

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from blindsum.site.audit_events import Entry, epsilon_so_far, sentence
from blindsum.site.releases import release_text
from blindsum_client.privacy.ledger import Account
from blindsum_common.privacy.accounting import conversion_term
from blindsum_common.results.summary import epsilon_text
from blindsum_common.text import count_of, listing

Accounts: TypeAlias = Callable[[str], Account | None]

_MOST_NAMED = 10
_HIDDEN = {
    "masking": "masked",
    "sharing": "in secret shares",
    "homomorphic": "encrypted",
    "none": "not masked",
    "sealed": "sealed",
}


@dataclass
class _Line:
    """One entry, or a run of a job's rounds or of its releases of one kind."""

    first: Entry
    last: Entry
    count: int = 0
    values: int = 0
    sites: Counter[str] = field(default_factory=Counter)  # In how many of the entries each is.
    dropped: Counter[str] = field(default_factory=Counter)
    divergence: float = 0.0  # The job's, after the last entry.

    def add(self, entry: Entry) -> None:
        self.last = entry
        self.count += 1
        self.values += entry.get("values", 0)
        self.sites.update(entry.get("peers") or entry.get("participants") or [])
        self.dropped.update(f"{site} ({why})" for site, why in entry.get("dropped", {}).items())


def audit_lines(entries: Iterable[Entry], accounts: Accounts, *, each: bool = False) -> list[str]:
    """Return a line for each event. Unless `each` is set, a run of like events shares one."""
    lines: list[_Line] = []
    latest: dict[str, _Line] = {}
    spent: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for entry in entries:
        job = str(entry.get("job"))
        repeats = entry.get("event") in ("release", "round")
        line = latest.get(job)
        is_second_charge = line is not None and _is_second_charge(line.last, entry)
        continues = line and repeats and _kind(line.last) == _kind(entry)
        if line is None or not continues or (each and not is_second_charge):
            lines.append(line := _Line(entry, entry))
        latest[job] = line
        if is_second_charge:
            line.last = entry
        elif repeats:
            line.add(entry)
        if entry.get("event") == "release" and (cost := entry.get("cost")):
            spent[job][cost["part"]] += cost["divergence"]
            line.divergence = max(spent[job].values())
    accounts = functools.cache(accounts)
    return [f"{_stamp(line)}  {_text(line, accounts)}" for line in lines]


def _kind(entry: Entry) -> tuple[Any, ...]:
    return entry.get("event"), entry.get("kind"), entry.get("protocol")


def _is_second_charge(before: Entry, entry: Entry) -> bool:
    """Whether two entries of a job are of one release, which read both parts of the data."""
    if entry.get("event") != "release" or _kind(before) != _kind(entry):
        return False
    parts = [it["cost"]["part"] for it in (before, entry) if it.get("cost")]
    return parts == ["training", "validation"]


def _stamp(line: _Line) -> str:
    """Format the time in UTC and the number of a line's first entry, and its job."""
    job = f"  {line.first['job']}:" if "job" in line.first else ""
    return f"{_time(line.first)}  #{line.first['number']}{job}"


def _time(entry: Entry) -> str:
    return f"{str(entry.get('time'))[:19].replace('T', ' ')}Z"


def _text(line: _Line, accounts: Accounts) -> str:
    entry = line.last
    try:
        if entry["event"] == "release":
            return _releases(line, accounts(entry["job"]))
        return _rounds(line) if entry["event"] == "round" else sentence(entry)
    except (KeyError, TypeError, ValueError):  # An event, or a form of one, from a later release.
        facts = {key: entry[key] for key in entry if key not in ("number", "time", "event", "job")}
        return f"Event {json.dumps(entry.get('event'))}: {json.dumps(facts, ensure_ascii=False)}"


def _releases(line: _Line, account: Account | None) -> str:
    entry = line.last
    text = f"Released {release_text(entry['kind'])}"
    if line.count > 1:
        text += f" {line.count:,} times"
    text += f' from "{entry["dataset"]}"'
    if entry["round"]:
        text += f" in {_span(line)}"
    text += (
        f": {count_of(line.values, 'value')}, {_HIDDEN.get(entry['protocol'], entry['protocol'])}"
    )
    if line.sites:
        text += f", with {_sites(line)}"
    return f"{text}{_until(line)}. {_cost(line, account)}"


def _cost(line: _Line, account: Account | None) -> str:
    if not line.last["cost"]:
        return "No guarantee of differential privacy."
    if account is None:
        return "Its epsilon is unknown, since the ledger has lost the job's delta."
    conversion = conversion_term(line.last["cost"]["order"], account.delta)
    epsilon = epsilon_text(max(line.divergence + conversion, 0.0))
    text = f"The job's epsilon so far is {epsilon} at delta {account.delta:g}"
    if not account.protects:
        return f"{text}, which is no guarantee for this dataset's unit."
    # Only a job that protects whole sites reserves more than its own epsilon.
    if account.epsilon > 1.01 * (account.rdp_budget + conversion):
        own = epsilon_text(account.epsilon - (account.rdp_budget - line.divergence))
        return f"{text} for the whole site, and at most {own} for one record or person."
    return f"{text}."


def _rounds(line: _Line) -> str:
    text = f"Finished {_span(line)} with {_sites(line) or 'no site'}{_until(line)}."
    if line.dropped:
        dropped = [
            f"{site} {times:,} times" if times > 1 else site for site, times in line.dropped.items()
        ]
        text += f" Dropped: {listing(dropped, _MOST_NAMED)}."
    return f"{text} {epsilon_so_far(line.last)}"


def _span(line: _Line) -> str:
    first, last = line.first["round"], line.last["round"]
    return f"round {last}" if first == last else f"rounds {first} to {last}"


def _sites(line: _Line) -> str:
    """Name a line's sites, with a count for each that was not in all its entries."""
    names = [
        site if times == line.count else f"{site} (in {times:,})"
        for site, times in sorted(line.sites.items())
    ]
    return listing(names, _MOST_NAMED)


def _until(line: _Line) -> str:
    return f", until #{line.last['number']} at {_time(line.last)}" if line.count > 1 else ""
