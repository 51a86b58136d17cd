"""Where the server may listen. This needs no library of the extra, so a command can check it first."""

import ipaddress
import socket
from typing import Any, NamedTuple


class Address(NamedTuple):
    family: socket.AddressFamily
    where: Any  # as `bind` takes it

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.where[0])


def is_loopback(host: str) -> bool:
    """Whether this is a loopback address, or the one name that no DNS server can point elsewhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def checked_address(host: str, port: int, api_key: str | None) -> Address:
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise ValueError("the API key must be printable ASCII with no spaces, and not empty")
    if api_key is None and not is_loopback(host):
        raise ValueError(
            f"others could reach --host {host!r}, so it needs an API key: set TPQUANT_API_KEY, or pass --api-key"
        )
    try:
        family, _, _, _, where = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--host {host!r} is not an address: {error}") from None
    address = Address(family, where)
    if api_key is None and not address.is_loopback:
        raise ValueError(f"{host} stands for {where[0]} here, which is not loopback; pass --host 127.0.0.1")
    return address


def listen(address: Address) -> socket.socket:
    try:
        listener = socket.create_server(address.where, family=address.family, backlog=2048)
    except OSError as error:
        raise OSError(f"cannot listen on port {address.where[1]} of {address.where[0]}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so no token waits
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
