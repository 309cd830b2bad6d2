"""The check that the other end of a loopback connection is the owner's: a process of this user, or of root.

Linux's kernel is asked about the one socket, which takes microseconds. Where it cannot be asked, as on macOS and
Windows, psutil looks for the socket among this user's processes, and root's do not count.
"""

import functools
import ipaddress
import os
import socket
import struct
import sys
from collections import deque
from contextlib import suppress
from typing import TypeAlias

Endpoint: TypeAlias = tuple[str, int]

# From sock_diag(7). Of a reply we read its type, the port that the socket is connected to, its user and inode.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_REQUEST = struct.Struct("=IHH8xBB2xi4s16s16s4xq")
_REPLY = struct.Struct("=4xH16x2s56xII")

_last_found: deque[int] = deque(maxlen=4)  # Most connections come from the same few processes.


def is_loopback(name: str) -> bool:
    """Return whether a host's name or address is this machine's own. Nothing is looked up."""
    try:
        return _address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def is_owners(far: Endpoint, near: Endpoint | None) -> bool:
    """Return whether the owner holds the socket at `far` that is connected to `near`, or listens if that is None."""
    with suppress(OSError):
        if is_loopback(far[0]):
            return _user_of(far, near) in (os.geteuid(), 0) if _kernel_answers() else _is_in_own_processes(far, near)
    return False


def listens_for_owner(host: str, port: int) -> bool | None:
    """Return whether all that listens at a loopback address is the owner's, or None if nothing does."""
    answers = []
    for address in ("127.0.0.1", "::1") if host == "localhost" else (host.strip("[]"),):
        with suppress(OSError), socket.create_connection((address, port), timeout=1) as probe:
            answers.append(is_owners(probe.getpeername()[:2], None))
    return all(answers) if answers else None


def is_connected_to_owner(port: int) -> bool:
    """Return whether this process is connected to that port, and only ever to the owner. gRPC hides its sockets."""
    import psutil

    try:
        connections = psutil.Process().net_connections("tcp")
    except (psutil.Error, OSError):
        return False
    open_ones = [each for each in connections if each.status == psutil.CONN_ESTABLISHED and each.raddr[1:] == (port,)]
    return bool(open_ones) and all(is_owners(each.raddr, each.laddr) for each in open_ones)


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(text.strip("[]"))
    return getattr(address, "ipv4_mapped", None) or address


@functools.cache
def _kernel_answers() -> bool:
    """Return whether `_user_of` is right about a socket of our own. A sandbox's kernel may not know the question."""
    with suppress(OSError), socket.create_server(("127.0.0.1", 0)) as own:
        return sys.platform == "linux" and _user_of(own.getsockname(), None) == os.geteuid()
    return False


def _user_of(far: Endpoint, near: Endpoint | None) -> int | None:
    """Return the id of the user whose process holds the socket, or None if no process does."""
    address, near_port = _address(far[0]), near[1] if near else 0
    family, ports = socket.AF_INET6 if address.version == 6 else socket.AF_INET, struct.pack("!HH", far[1], near_port)
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    ends = ports, address.packed, _address(near[0]).packed if near else b""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_REQUEST.pack(*header, family, socket.IPPROTO_TCP, -1, *ends, -1))
        kind, connected_to, user, inode = _REPLY.unpack_from(kernel.recv(4096).ljust(_REPLY.size))
    # A socket that was closed right after sending has no inode, and is given as root's. For one that is gone, the
    # kernel answers with whatever listens on its port.
    return user if kind == _SOCK_DIAG_BY_FAMILY and inode and connected_to == ports[2:] else None


def _is_in_own_processes(far: Endpoint, near: Endpoint | None) -> bool:
    import psutil

    def is_same(found: Endpoint, wanted: Endpoint) -> bool:
        address = _address(found[0])
        return found[1] == wanted[1] and (address.is_unspecified or address == _address(wanted[0]))

    user = psutil.Process().username()
    for pid in dict.fromkeys([*_last_found, *reversed(psutil.pids())]):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            for each in process.net_connections("tcp") if process.username() == user else ():
                is_kind = each.raddr and is_same(each.raddr, near) if near else each.status == psutil.CONN_LISTEN
                if is_kind and is_same(each.laddr, far):
                    _last_found.append(pid)
                    return True
    return False
