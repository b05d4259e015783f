"""How a URL is reached: directly or through a proxy, and trusting which certificate authorities."""

from __future__ import annotations

import base64
import http.client
import ipaddress
import os
import select
import socket
import ssl
import threading
import urllib.request
from contextlib import suppress
from functools import cache
from importlib import import_module
from urllib.parse import SplitResult, quote, unquote, urlsplit

from onnxray.client.errors import RequestError

_URL_SIGNS = "%/:=&?+@,;!$'()*~"
_RELAY_BYTES = 1 << 16


def basic_credentials(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def route(url: SplitResult) -> tuple[http.client.HTTPConnection, str, dict[str, str]]:
    """Returns the connection to open, what to ask it for, and the headers that a proxy needs."""
    secure = url.scheme == "https"
    host, port = url.hostname or "", url.port or (443 if secure else 80)
    target = quote(f"{url.path}?{url.query}".removesuffix("?"), safe=_URL_SIGNS)
    proxy = _proxy_for(url)
    if proxy is None:
        return _connection(host, port, secure), target, {}

    headers = {}
    if proxy.username:
        credentials = basic_credentials(unquote(proxy.username), unquote(proxy.password or ""))
        headers["Proxy-Authorization"] = credentials
    secure_proxy = proxy.scheme == "https"
    proxy_port = proxy.port or (443 if secure_proxy else 80)
    connection = _connection(proxy.hostname or "", proxy_port, secure or secure_proxy)
    if secure and secure_proxy:
        _reach_over_tls(connection)
    if secure:
        connection.set_tunnel(host, port, headers)
        return connection, target, {}
    return connection, f"http://{url.netloc}{target}", headers


def _reach_over_tls(tunnelling: http.client.HTTPConnection) -> None:
    """Makes a connection speak TLS with its proxy too, and not only through the tunnel."""

    def open_socket(*_: object) -> socket.socket:
        outer = _connection(tunnelling.host, tunnelling.port, secure=True)
        outer.timeout = tunnelling.timeout
        outer.connect()
        assert isinstance(outer.sock, ssl.SSLSocket)
        return _as_plain_socket(outer.sock)

    tunnelling._create_connection = open_socket  # type: ignore[attr-defined]


def _connection(host: str, port: int, secure: bool) -> http.client.HTTPConnection:
    if not secure:
        return http.client.HTTPConnection(host, port)
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return http.client.HTTPSConnection(host, port, context=_tls_context(bundle))


@cache
def _tls_context(bundle: str | None) -> ssl.SSLContext:
    """Returns a context that trusts the authorities in this file or folder, or else the system's."""
    if not bundle:
        context = ssl.create_default_context()
        with suppress(ImportError, OSError):  # Some builds of Python know no authority without it.
            context.load_verify_locations(import_module("certifi").where())
        return context
    try:
        if os.path.isdir(bundle):
            return ssl.create_default_context(capath=bundle)
        return ssl.create_default_context(cafile=bundle)
    except OSError as error:
        raise RequestError(f"The CA bundle {bundle} cannot be read: {error.strerror}.") from None


def _proxy_for(url: SplitResult) -> SplitResult | None:
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or _bypasses_proxy(url, proxies.get("no", "")):
        return None
    with suppress(ValueError):
        proxy = urlsplit(address if "://" in address else f"http://{address}")
        if proxy.scheme in ("http", "https") and proxy.hostname and proxy.port != 0:
            return proxy
    raise RequestError("Write the proxy's variable like http://proxy.example.com:3128.")


def _bypasses_proxy(url: SplitResult, no_proxy: str) -> bool:
    for entry in no_proxy.split(","):
        with suppress(ValueError):  # The standard library matches names, but no range such as 10.0.0.0/8.
            if ipaddress.ip_address(url.hostname or "") in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    return bool(urllib.request.proxy_bypass(url.netloc))


class _LocalSocket(socket.socket):
    def setsockopt(self, *_: object) -> None:
        """Does nothing. http.client sets a TCP option, which a socket pair would refuse."""


def _as_plain_socket(outer: ssl.SSLSocket) -> socket.socket:
    """Returns a socket whose bytes travel through `outer`. Closing it closes `outer`.

    An https:// service behind an https:// proxy needs TLS inside TLS, but Python wraps only a plain socket. So the
    inner connection gets one end of a socket pair, and a thread relays between the other end and the proxy.
    """
    ours, theirs = socket.socketpair()
    theirs = _LocalSocket(fileno=theirs.detach())
    theirs.settimeout(outer.gettimeout())
    threading.Thread(target=_relay, args=(ours, outer), daemon=True).start()
    return theirs


def _relay(plain: socket.socket, outer: ssl.SSLSocket) -> None:
    """Only this thread uses `outer`, and it never blocks on it, so an early answer gets through a long upload."""
    outer.setblocking(False)
    unsent = b""
    with plain, outer, suppress(OSError):
        while True:
            if not outer.pending():
                readable: list[socket.socket]
                if unsent:  # Take no more from the inner connection until the proxy has this.
                    readable, _, _ = select.select([outer], [outer], [])
                else:
                    readable, _, _ = select.select([outer, plain], [], [])
                if plain in readable:
                    unsent = plain.recv(_RELAY_BYTES)
                    if not unsent:
                        return
            with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
                received = outer.recv(_RELAY_BYTES)
                if not received:
                    return
                plain.sendall(received)
            with suppress(ssl.SSLWantReadError, ssl.SSLWantWriteError):
                unsent = unsent[outer.send(unsent) :] if unsent else b""
