"""Commands for long-running processes: `serve` and `worker`."""

import errno
import gc
import ipaddress
import os
import signal
import socket
import warnings
from contextlib import suppress

import click
lazy from celery import signals
lazy from celery.exceptions import SecurityWarning
lazy from celery.worker import state
lazy from celery.worker.control import inspect_command
lazy from django.conf import settings
lazy from django.db import connection
lazy from django.urls import get_script_prefix
lazy from waitress.server import create_server

from engine.core.exceptions import ExitCode, InvalidInputError
from engine.core.limits import MAX_UPLOAD_BYTES
from evals_project import boot
from evals_project.cli.console import DEFAULT_HOST, DEFAULT_PORT, print_message
lazy from accounts.services import create_setup_link
lazy from evals_project.celery import (
    BrokerUnavailableError,
    app,
    check_broker_url,
    fetch_worker_identities,
    get_installation_identity,
)
lazy from evals_project.proxy import create_wsgi_application
lazy from runs.execution.scheduler import run_scheduler
lazy from runs.tasks import enqueue_run, get_broker_warning
lazy from webhooks.tasks import start_delivery_thread

# Less than the 30 seconds that most supervisors wait before sending SIGKILL.
_GRACE_SECONDS = 25
_SHUTDOWN_SIGNALS = signal.SIGINT, signal.SIGTERM


@click.command("serve")
@click.option(
    "--host",
    default=DEFAULT_HOST,
    show_default=True,
    help="The address to listen on. 0.0.0.0 lets other machines connect.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=DEFAULT_PORT,
    show_default=True,
    help="The port to listen on. 0 picks a free one.",
)
def serve_dashboard(host: str, port: int) -> None:
    """Serve the dashboard and the REST API.

    If there is no admin, this prints a one-time link that creates the first admin.
    """
    for signal_number in _SHUTDOWN_SIGNALS:
        signal.signal(signal_number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), _open_listener(host, port) as listener:
        boot.initialize_installation()
        if not settings.EVALWORKS_ORIGIN and listener.getsockname()[0] not in ("127.0.0.1", "::1"):
            # The server listens on a public interface, so clients may use any host name.
            settings.ALLOWED_HOSTS = ["*"]
        server = create_server(
            create_wsgi_application(),
            sockets=[listener],
            threads=8,
            # A browser keeps several connections open, and select() stops at 1,024 files.
            connection_limit=1000,
            asyncore_use_poll=True,
            # Above MAX_UPLOAD_BYTES, so that the upload form reports the error, not waitress.
            max_request_body_size=2 * MAX_UPLOAD_BYTES,
            clear_untrusted_proxy_headers=not settings.EVALWORKS_ORIGIN,
            ident="evalworks",
        )
        _print_startup_message(listener)
        if warning := get_broker_warning():
            click.echo(f"Warning: {warning}", err=True)
        run_scheduler.start_polling(enqueue_run)
        start_delivery_thread()
        # With the thresholds that `main` sets, garbage from requests would accumulate for hours.
        gc.freeze()
        gc.set_threshold(20_000, 1, 1)
        try:
            server.run()
        finally:
            run_scheduler.stop_executors(timeout_seconds=5)


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(socket.getaddrinfo(host, port, family)[0][4], family=family)
    except socket.gaierror, UnicodeError:
        raise InvalidInputError(
            f'--host "{host}" is not a valid address. Pass one such as 127.0.0.1, with no port.',
            code="invalid_host",
        ) from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InvalidInputError(
                f"Port {port} is already in use. Stop what is using it, or pass another --port.",
                code="port_in_use",
            ) from None
        reason = os.strerror(error.errno or 0)
        raise InvalidInputError(
            f"Cannot listen on {host}, port {port}: {reason}. Pass another --host or --port.",
            code="listen_failed",
        ) from None


def _print_startup_message(listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    if address.is_unspecified:
        host = "::1" if address.version == 6 else DEFAULT_HOST
    local_url = f"http://[{host}]:{port}" if address.version == 6 else f"http://{host}:{port}"
    origin = settings.EVALWORKS_ORIGIN or local_url
    proxy_note = f" through a proxy to {local_url}" if origin != local_url else ""
    click.echo(f"Evalworks is at {origin}{get_script_prefix()}{proxy_note} (Ctrl-C stops it)")
    if path := create_setup_link():
        click.echo(f"Set up the first admin with this one-time link:\n\n  {origin}{path}\n")
    connection.close()
    if not address.is_loopback and not origin.startswith("https:"):
        click.echo(
            "Other machines can connect, over plain HTTP. For a team, put an HTTPS proxy "
            "in front and set EVALWORKS_PUBLIC_URL.",
            err=True,
        )


@click.command("worker")
@click.option("--check", is_flag=True, help="Only check that a worker on this host responds.")
def start_worker(check: bool) -> None:
    """Start a Celery worker that executes runs from the dashboard and the API.

    Start one per CPU core. After Ctrl-C or SIGTERM it finishes the cases in progress and leaves the
    rest to other workers.
    """
    boot.configure_django()
    check_broker_url()
    if check:
        _check_local_worker()
        return
    for signal_number in _SHUTDOWN_SIGNALS:
        signal.signal(signal_number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        boot.initialize_installation()
        _run_worker()


def _run_worker() -> None:
    if warning := get_broker_warning():
        print_message(f"Warning: {warning}")
    own_identity = get_installation_identity()
    connection.close()
    inspect_command(name="identity")(lambda _: own_identity)
    # Celery's warning about running as root names an option that this command does not have.
    warnings.filterwarnings("ignore", category=SecurityWarning)

    def handle_shutdown(*_: object) -> None:
        # After a second signal, do not wait for calls in flight.
        is_second_signal, state.should_stop = state.should_stop is not None, 0
        run_scheduler.request_shutdown(0 if is_second_signal else _GRACE_SECONDS)
        with suppress(ConnectionError):
            os.write(2, b"Stopping after the cases in progress. Ctrl-C again stops now.\n")

    class Worker(app.Worker):  # type: ignore[misc]
        def install_platform_tweaks(self, _: object) -> None:
            """Replace Celery's handlers, which wait for the pool even on a second Ctrl-C."""
            for signal_number in _SHUTDOWN_SIGNALS:
                signal.signal(signal_number, handle_shutdown)

    signals.worker_ready.connect(lambda **_: print_message("The worker is ready."), weak=False)
    worker = Worker(
        hostname=f"{os.getpid()}@{socket.gethostname()}",
        pool="threads",
        # The task only passes a run to the scheduler, which has its own threads.
        concurrency=1,
        quiet=True,
        without_mingle=True,
        without_gossip=True,
        without_heartbeat=True,
    )
    # The collection after each run would otherwise traverse every imported module.
    gc.freeze()
    # Runs that the sweep finds start without a message, so work continues during a broker outage.
    run_scheduler.start_polling(run_scheduler.submit_runs)
    start_delivery_thread()
    try:
        worker.start()
    finally:
        run_scheduler.stop_executors(_GRACE_SECONDS)
    if worker.exitcode:
        raise click.exceptions.Exit(ExitCode.UNAVAILABLE)


def _check_local_worker() -> None:
    try:
        has_replied = any(
            name.endswith(f"@{socket.gethostname()}") for name in fetch_worker_identities()
        )
    except BrokerUnavailableError as error:
        print_message(str(error))
        has_replied = False
    print_message(f"{'A' if has_replied else 'No'} worker on this host responded.")
    if not has_replied:
        raise click.exceptions.Exit(ExitCode.UNAVAILABLE)
