"""Finding the browsers, and a port for a server."""

import shutil
import socket

import pytest


def find(*names):
    """These tests run only when asked for, so a missing browser is a failure and not a skip."""
    found = next(filter(None, map(shutil.which, names)), None)
    return found or pytest.fail(f"Install one of {names}, and put it on PATH.")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
