"""The list of addresses at which a broker may be found."""

import ipaddress
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote

from allotment._errors import Invalid

# Where a broker listens unless it is told otherwise.
_DEFAULT_PORT = 7411
# Far more than a cluster has brokers, and few enough to go round.
_MAX_ADDRESSES = 64
# Long enough to be no name of a host or a file.
TOKEN = re.compile(r"allot_[0-9a-f]{16}\w*")


@dataclass(frozen=True)
class Address:
    host: str
    """With its brackets if it is IPv6, or else the path of a socket."""
    port: int | None = _DEFAULT_PORT
    """None for a socket."""
    tls: bool | None = None
    """None leaves it to the credentials."""

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        scheme = {None: "", True: "https://", False: "http://"}[self.tls]
        return f"{scheme}{self.host}:{self.port}"

    @property
    def target(self) -> str:
        """As gRPC names it."""
        return f"unix:{quote(self.host)}" if self.port is None else f"dns:///{self.host}:{self.port}"

    @property
    def place(self) -> tuple[str, int | None]:
        """Equal for two ways of writing one address."""
        return self.host if self.port is None else self.host.lower(), self.port

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


DEFAULT = (Address("127.0.0.1"),)


def parse(brokers: str | Iterable[str]) -> tuple[Address, ...]:
    """Reads `ADDRESS[,…]`, or a list of those."""
    text = brokers if isinstance(brokers, str) else ",".join(brokers)
    if TOKEN.search(text):
        raise Invalid("a token is given as the broker's address; pass it as `token`")
    entries = [entry.strip() for entry in text.split(",") if entry.strip()]
    if not 1 <= len(entries) <= _MAX_ADDRESSES:
        raise Invalid(f"expected 1 to {_MAX_ADDRESSES} broker addresses, such as 127.0.0.1:7411")
    return tuple(map(_address, entries))


def _address(entry: str) -> Address:
    # `unix:7411` is a host and a port.
    if socket := re.fullmatch(r"(?:unix://|unix:(?!//|\d+$)|(?=/))(.+)", entry):
        return Address(os.path.abspath(socket[1]), port=None, tls=False)
    scheme, _, rest = entry.rpartition("://")
    schemes = {"": None, "http": False, "https": True}
    if scheme.lower() not in schemes:
        raise Invalid(
            f"{entry!r} has an unknown scheme; "
            "write HOST:PORT, https://HOST:PORT, http://HOST:PORT or unix:PATH"
        )
    match = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::(\w*))?/*", rest, re.ASCII)
    # The resolver would read a lone port as a 32-bit IP address.
    if not match or match[1].isdigit():
        raise Invalid(
            f"{entry!r} is not an address such as 127.0.0.1:7411, broker.example.com:7411 or [::1]:7411"
        )
    host, port = match.groups(str(_DEFAULT_PORT))
    if not (port.isdigit() and 1 <= int(port) <= 65535):
        raise Invalid(f"the port of {entry!r} is not a number from 1 to 65535")
    return Address(host, int(port), schemes[scheme.lower()])
