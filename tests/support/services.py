"""Helpers for optional external services, ports and polling."""

import os
import random
import socket
import time
from contextlib import suppress

import pytest


def require_service(value, service_name, hint):
    """Return `value` if set. Otherwise skip, or fail if EVALWORKS_TEST_REQUIRE_SERVICES is set."""
    if value:
        return value
    if os.environ.get("EVALWORKS_TEST_REQUIRE_SERVICES"):
        pytest.fail(f"{service_name} is missing: {hint}")
    pytest.skip(f"needs {service_name}: {hint}")


def require_postgres_url():
    url = os.environ.get("EVALWORKS_TEST_POSTGRES_URL")
    return require_service(url, "PostgreSQL", "set EVALWORKS_TEST_POSTGRES_URL")


def require_redis_url():
    url = os.environ.get("EVALWORKS_TEST_REDIS_URL")
    return require_service(url, "Redis", "set EVALWORKS_TEST_REDIS_URL")


def _list_worker_ports():
    """Return this pytest worker's partition of the ports below the ephemeral range."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(
        range(20_000 + worker, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    )
    # Shuffle to avoid collisions with another pytest process on the same machine.
    random.SystemRandom().shuffle(ports)
    return ports


_PORTS = iter(_list_worker_ports())


def allocate_port():
    """Return a free port that stays unassigned while its server is starting or down."""
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    pytest.fail("No port is free.")


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout_seconds} s"
        time.sleep(0.02)
    return value
