"""Owner IDs of leases. They identify a process, so that its machine can detect its exit at once."""

import os
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from django.conf import settings
from django.db.models import Expression
from django.db.models.functions import Now
lazy import psutil


def create_owner_id() -> str:
    return f"{_get_machine_id()} {os.getpid()} {_read_clock():.6f}"


def build_lease_expiry() -> Expression:
    """Return a lease's expiry time on the database clock, the only one that all machines share."""
    return Now() + timedelta(seconds=settings.EVALWORKS_LEASE_SECONDS)


def is_owner_alive(owner_id: str) -> bool | None:
    """Return whether the process `owner_id` is alive, or None if unknown (another machine)."""
    machine_id, pid, lease_time = owner_id.rsplit(" ", 2)
    if machine_id != _get_machine_id():
        return None
    try:
        process = psutil.Process(int(pid))
        process_start_time = process.create_time() - (
            psutil.boot_time() if sys.platform == "linux" else 0
        )
        # A process that started after the lease is a different process with a reused PID.
        return (
            process.status() != psutil.STATUS_ZOMBIE and process_start_time < float(lease_time) + 2
        )
    except psutil.Error:
        # Some systems hide other users' processes.
        return None if psutil.pid_exists(int(pid)) else False


def _read_clock() -> float:
    # On Linux, setting the clock shifts process start times, but not their time since boot.
    if sys.platform == "linux":
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.time()


def _get_machine_id() -> str:
    # Machines and containers can share a host name without seeing each other's processes.
    with suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()}/{boot_id}/{Path('/proc/self/ns/pid').stat().st_ino}"
    return socket.gethostname()
