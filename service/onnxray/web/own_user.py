"""Tells whether a request comes straight from the operating-system user who runs the service.

The system says who owns the other end of a loopback connection. A proxy calls on behalf of others, so it does not
count even if that user runs it.
"""

import ipaddress
import os
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from flask import request

_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-Ip")
# These add no such header unless they are told to.
_SILENT_PROXIES = ("nginx", "openresty", "haproxy", "envoy", "socat", "stunnel", "stunnel4")
_TABLE_READS = 3  # The kernel's table can skip a row while other connections open and close.

_known: WeakKeyDictionary[socket.socket, bool] = WeakKeyDictionary()


class Endpoint(NamedTuple):
    host: str
    port: int


def is_calling() -> bool:
    connection: socket.socket | None = request.environ.get("gunicorn.socket")
    # HTTP/1.0 is what nginx speaks to a server by default, and no browser does.
    is_passed_on = request.environ["SERVER_PROTOCOL"] == "HTTP/1.0" or any(
        name in request.headers for name in _PROXY_HEADERS
    )
    if connection is None or is_passed_on:
        return False
    if connection not in _known:
        is_own = is_own_by_kernel_table if sys.platform == "linux" else is_own_by_processes
        try:
            _known[connection] = is_own(
                _endpoint(connection.getpeername()), _endpoint(connection.getsockname())
            )
        except OSError:  # The caller has gone, or the system does not say.
            return False
    return _known[connection]


def is_own_by_kernel_table(client: Endpoint, server: Endpoint) -> bool:
    """Looks the client's socket up in Linux's tables of connections."""
    ports = f":{client.port:04X}", f":{server.port:04X}"
    for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) * _TABLE_READS:
        for line in table.read_text().splitlines() if table.exists() else ():
            if not all(port in line for port in ports):
                continue
            _, local, remote, _, _, _, _, user, _, inode, *_ = line.split()
            # A socket that has been closed has no inode, and is listed as root's.
            if inode != "0" and (_table_endpoint(local), _table_endpoint(remote)) == (client, server):
                return int(user) == os.geteuid() and not _is_held_by_proxy(inode)
    return False


def is_own_by_processes(client: Endpoint, server: Endpoint) -> bool:
    """Looks for the client's socket in our user's processes, which is all that macOS shows without root."""
    import psutil

    for pid in sorted(psutil.pids(), reverse=True):  # A command that calls us is among the newest.
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.uids().effective != os.geteuid():
                continue
            for each in process.net_connections("tcp"):
                if each.raddr and (_endpoint(each.laddr), _endpoint(each.raddr)) == (client, server):
                    return process.name() not in _SILENT_PROXIES
    return False


def _is_held_by_proxy(inode: str) -> bool:
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{pid}/comm", "rb") as name:
            if os.fsdecode(name.read().strip()) in _SILENT_PROXIES and _holds(pid, inode):
                return True
    return False


def _holds(pid: str, inode: str) -> bool:
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(f"/proc/{pid}/fd/{descriptor}") == f"socket:[{inode}]":
                return True
    return False


def _table_endpoint(text: str) -> Endpoint:
    """The table gives an address in hexadecimal, as 32-bit words in the machine's byte order."""
    host, port = text.split(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    return _endpoint((struct.pack(f"={len(words)}I", *words), int(port, 16)))


def _endpoint(address: tuple[str | bytes, int]) -> Endpoint:
    """An IPv6 socket that calls an IPv4 address has the same endpoints as an IPv4 socket."""
    host = ipaddress.ip_address(address[0])
    return Endpoint(str(getattr(host, "ipv4_mapped", None) or host), address[1])
