"""Turns `--interface` into an address of this machine."""

import socket

import psutil

from cluster.errors import SetupError

EVERY_INTERFACE = ("0.0.0.0", "::")


def address_on(interface: str) -> str:
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)  # Reversed, so that an interface's first address wins.
        if entry.family == socket.AF_INET
    }
    if interface not in addresses:
        raise SetupError(
            f"--interface {interface}: {socket.gethostname()} has no such interface with an IPv4 address, "
            f"only {', '.join(sorted(addresses))}"
        )
    return addresses[interface]
