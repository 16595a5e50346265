"""The network route to the coordinator, and diagnosing why it cannot be reached."""

import base64
import contextlib
import datetime
import http.client
import os
import socket
import ssl
import urllib.parse
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from cryptography import x509

from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.transport.network import is_loopback

_TIMEOUT_SECONDS = 5
# OpenSSL's codes for a certificate that is not yet, or no longer, valid; and for another name.
_WRONG_TIME, _WRONG_NAME = (9, 10), (62, 64)
_SET_CLOCK = "Set this machine's clock, by NTP, or have the operator set the coordinator's."


class BrokenRouteError(BlindsumError):
    """The coordinator cannot be reached, for a cause that has been identified.

    The message starts with the kind of problem: DNS, port, proxy, certificate or clock.
    """


@dataclass(frozen=True)
class Route:
    """The coordinator's address, and the HTTP proxy through which it is reached, if any."""

    address: str
    proxy: str | None

    @classmethod
    def to(cls, address: str, proxy: str | None) -> Self:
        """Choose the route to an address, through `proxy` or else the environment's proxy.

        HTTPS_PROXY and HTTP_PROXY are not used for a loopback address.
        """
        host = address.rpartition(":")[0]
        proxy = proxy or os.environ.get("grpc_proxy")  # noqa: SIM112
        if not (proxy or is_loopback(host) or urllib.request.proxy_bypass(address)):
            found = urllib.request.getproxies()
            proxy = found.get("https") or found.get("http")
        return cls(address, _normalised_proxy(proxy) if proxy else None)

    def check(self, authority: str, own_certificate: str) -> None:
        """Try a TLS handshake, and raise BrokenRouteError for the first step that fails."""
        check_dates(x509.load_pem_x509_certificate(own_certificate.encode()))
        try:
            self._shake_hands(authority, check_name=True)
        except ssl.SSLCertVerificationError as error:
            raise BrokenRouteError(self._explain(error, authority)) from None
        except OSError as error:
            raise BrokenRouteError(
                f"port: what answers at {self.address} does not speak TLS as a coordinator does "
                f"({error}). Check the port, and that nothing between ends TLS."
            ) from None

    def _explain(self, error: ssl.SSLCertVerificationError, authority: str) -> str:
        if error.verify_code in _WRONG_TIME:
            return (
                f"clock: by this machine's, the coordinator's {error.verify_message}. {_SET_CLOCK}"
            )
        if error.verify_code in _WRONG_NAME:
            with contextlib.suppress(OSError):
                names = ", ".join(self._shake_hands(authority, check_name=False))
                return (
                    f"certificate: the coordinator's is for {names}, and not for {self._host}. "
                    "Dial one of those, or have its operator add this one to `hosts`."
                )
        return (
            f"certificate: the one at {self.address} is not from this federation's authority. "
            "Check the address, and exempt it from any firewall that inspects TLS."
        )

    def _shake_hands(self, authority: str, *, check_name: bool) -> list[str]:
        """Do a TLS handshake, and return the host names on the coordinator's certificate."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=authority)
        context.set_alpn_protocols(["h2"])
        context.check_hostname = check_name
        with self._open() as plain, context.wrap_socket(plain, server_hostname=self._host) as tls:
            certificate = x509.load_der_x509_certificate(tls.getpeercert(True) or b"")
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return [str(name.value) for name in names]

    @contextlib.contextmanager
    def _open(self) -> Iterator[socket.socket]:
        port = int(self.address.rpartition(":")[2])
        connection = self._tunnel(self.proxy, port) if self.proxy else self._direct(port)
        with connection:
            yield connection

    def _direct(self, port: int) -> socket.socket:
        try:
            return socket.create_connection((self._host, port), _TIMEOUT_SECONDS)
        except (socket.gaierror, UnicodeError):
            raise BrokenRouteError(
                f"DNS: the name {self._host} is not known here. Check it, and this machine's DNS. "
                "If only a proxy reaches outside, set HTTPS_PROXY."
            ) from None
        except ConnectionRefusedError:
            raise BrokenRouteError(
                f"port: {self.address} refuses connections. "
                "Start the coordinator, or check the port."
            ) from None
        except OSError as error:
            raise BrokenRouteError(
                f"port: nothing answers at {self.address} ({error.strerror or error}). Open the "
                "firewall for it, or set HTTPS_PROXY if only a proxy reaches outside."
            ) from None

    def _tunnel(self, proxy: str, port: int) -> socket.socket:
        url = urllib.parse.urlsplit(proxy)
        headers = {}
        if url.username:
            pair = urllib.parse.unquote(f"{url.username}:{url.password or ''}")
            headers["Proxy-Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        connection = http.client.HTTPConnection(url.hostname or "", url.port, _TIMEOUT_SECONDS)
        connection.set_tunnel(self._host, port, headers)
        try:
            connection.connect()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            raise BrokenRouteError(
                f"proxy: {url.hostname}:{url.port} gave no tunnel to {self.address} ({error}). "
                "Check its URL and password, and have it allow CONNECT to that port."
            ) from None
        tunnel: socket.socket = connection.sock
        return tunnel

    @property
    def _host(self) -> str:
        return self.address.rpartition(":")[0].strip("[]")


def check_dates(certificate: x509.Certificate) -> None:
    """Raise BrokenRouteError if the member's certificate is not valid by this machine's clock.

    TLS itself would say only that the connection was closed.
    """
    now = datetime.datetime.now(datetime.UTC)
    if now < certificate.not_valid_before_utc:
        raise BrokenRouteError(
            f"clock: it is {now:%Y-%m-%d} here, before this certificate was issued. {_SET_CLOCK}"
        )
    if now > certificate.not_valid_after_utc:
        raise BrokenRouteError(
            f"certificate: this member's expired on {certificate.not_valid_after_utc:%Y-%m-%d}, "
            f"and the clock here says {now:%Y-%m-%d}. If that is right, ask for a new invite and "
            "run `blindsum client join` on the same folder, which keeps its identity and ledgers."
        )


def check_clock(theirs: float) -> None:
    """Raise BrokenRouteError if the coordinator's Unix time is over ten minutes from ours."""
    ahead = datetime.datetime.now(datetime.UTC).timestamp() - theirs
    if abs(ahead) > 600:
        way = "ahead of" if ahead > 0 else "behind"
        raise BrokenRouteError(
            f"clock: this one is {abs(ahead) / 60:,.0f} minutes {way} the coordinator's. "
            f"{_SET_CLOCK}"
        )


def _normalised_proxy(proxy: str) -> str:
    with contextlib.suppress(ValueError):
        url = urllib.parse.urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if url.scheme == "http" and url.hostname:
            return f"http://{url.netloc}{'' if url.port else ':80'}"
    raise InputError(
        "proxy: its URL should be like http://proxy.example.org:3128, with any user:password@ "
        "before the name. Correct --proxy or HTTPS_PROXY."
    )
