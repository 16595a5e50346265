"""Settings that both ends of a gRPC connection must agree on."""

import ipaddress
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

PROTOCOL_VERSION = 3

# Each message has a cost of its own, and larger chunks than this save little more of it.
CHUNK_BYTES = 512 * 1024
MAX_MESSAGE_BYTES = 8 * 1024 * 1024
MAX_LEDGER_COPY_BYTES = 1024 * 1024
PAGE_BYTES = 1024 * 1024
# The trailing metadata by which the coordinator's own UNAVAILABLE differs from a broken link's.
NOT_YET = ("blindsum-not-yet", "1")

Item = TypeVar("Item")

_BOTH = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # A silent link is noticed only when both timeouts have passed.
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.ping_timeout_ms", 30_000),
]
SERVER_OPTIONS = [
    *_BOTH,
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    # Otherwise a second coordinator could bind the same port and take half of the sites.
    ("grpc.so_reuseport", 0),
]
# Members ping often enough for a firewall that forgets a connection after five idle seconds.
CHANNEL_OPTIONS = [*_BOTH, ("grpc.keepalive_time_ms", 3_000), ("grpc.enable_retries", 0)]


def pages(items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Yield the items in lists that each fit a message. There is always at least one list."""
    page: list[Item] = []
    held = 0
    for item in items:
        if page and held + size(item) > PAGE_BYTES:
            yield page
            page, held = [], 0
        page.append(item)
        held += size(item)
    yield page


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_address(text: str) -> str:
    """Return the text if it has the form host:port, and otherwise raise ValueError."""
    found = re.fullmatch(r"(?:[\w.-]{1,253}|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", text, re.ASCII)
    if not (found and 0 < int(found[1]) < 65536):
        raise ValueError("an address is a host and a port")
    return text


def address(host: str, port: int) -> str:
    """Join a host and a port, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
