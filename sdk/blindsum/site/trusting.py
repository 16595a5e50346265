"""`client trust`: confirming a site's peers, and showing whom it has confirmed."""

import json as jsonlib

from blindsum.jobs.remote import CoordinatorClient
from blindsum.terminal import say, table, warn
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.pins import (
    Pins,
    confirm_federation,
    list_fingerprint,
    load_pins,
    parse_fingerprint,
    save_pins,
)
from blindsum_client.policy.rules import load_policy
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.membership.identity import fingerprint
from blindsum_common.text import count_of, require_name


def pin(site: MemberFolder, name: str, given: str | None) -> None:
    """Pin one peer by name, or without a fingerprint unpin it."""
    pins = load_pins(site.pins) or Pins()
    if given is not None:
        pins.peers[require_name(name, "a site")] = parse_fingerprint(given)
        pins.exclusive = True
    elif pins.peers.pop(name, None) is None:
        raise InputError(f"{name!r} is not pinned. `blindsum client trust {site.path}` lists pins.")
    save_pins(site.pins, pins)


def confirm(site: MemberFolder, agreed: str) -> dict[str, str]:
    """Confirm all sites that the coordinator lists, if the list has the `agreed` fingerprint.

    Returns each listed site's fingerprint, by name.
    """
    listed = _ask_coordinator(site)
    confirm_federation(site, listed, agreed)
    return listed


def listed_sites(site: MemberFolder) -> dict[str, str] | None:
    """Ask the coordinator for each site's fingerprint, or warn and return None if that fails.

    A site's own pins can be shown without the list.
    """
    try:
        return _ask_coordinator(site)
    except BlindsumError as error:
        warn(f"The federation's fingerprint cannot be shown. {error}")
        return None


def show(site: MemberFolder, listed: dict[str, str] | None, *, json: bool) -> None:
    """Print this site's fingerprint, which peers it has confirmed, and what that means for it."""
    own = site.membership.name
    key = fingerprint(site.identity().public)
    federation = None if listed is None else list_fingerprint(site, listed)
    pins = load_pins(site.pins) or Pins(exclusive=False)
    trusting = load_policy(site.policy).trust_coordinator and not pins.exclusive
    peers = {
        (name, theirs): pins.peers.get(name) == theirs
        for name, theirs in sorted({*pins.peers.items(), *(listed or {}).items()})
        if name != own
    }
    if json:
        facts = {
            "name": own,
            "fingerprint": key,
            "federation": federation,
            "peers": [
                {"name": name, "fingerprint": theirs, "confirmed": confirmed}
                for (name, theirs), confirmed in peers.items()
            ],
            "exclusive": pins.exclusive,
            "trust_coordinator": trusting,
        }
        print(jsonlib.dumps(facts, indent=2))
        return
    say(f"This site, {own}: {key}")
    rows = [
        [*peer, "confirmed" if confirmed else "unconfirmed"] for peer, confirmed in peers.items()
    ]
    if rows:  # Beside its own row, a stranger with a name like this site's stands out.
        rows = sorted([*rows, [own, key, "this site"]])
    table(["site", "fingerprint", "state"], rows, "It has confirmed nobody.")
    if pins.exclusive:
        say("It joins a sum only if every other site in it is pinned here.")
    elif trusting:
        say("It shares noise with any site, since its policy has trust_coordinator = true.")
    else:
        say("In a sum with any unconfirmed site, it adds the whole noise itself.")
    if federation:
        say(f"Federation: {federation}")
    if federation and not all(peers.values()):
        others = count_of(len(rows) - 1, "other site")
        say(f"Ask each of the {others} above for theirs, by telephone or signed mail.")
        say("If you know each of them, and all have this fingerprint, run:")
        say(f"  blindsum client trust {site.path} --federation FINGERPRINT")


def _ask_coordinator(site: MemberFolder) -> dict[str, str]:
    sites = CoordinatorClient(site.path).sites()
    listed = {it["name"]: it["fingerprint"] for it in sites}
    if len(listed) < len(sites):
        raise BlindsumError("The coordinator lists two sites under one name. Confirm nothing.")
    return listed
