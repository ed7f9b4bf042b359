"""The Celery app and its two messages: a run ID, and a request for worker identities.

Runs are stored in the database, so a lost message loses no work.
"""

import os
import re
from contextlib import suppress
from importlib.metadata import version
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery
from django.conf import settings
from django.db.migrations.recorder import MigrationRecorder
from django.utils.crypto import salted_hmac
from kombu.common import Broadcast
from kombu.exceptions import OperationalError
from kombu.utils.url import parse_ssl_cert_reqs
from redis import RedisError

from engine.core.exceptions import InvalidInputError
from runs.execution.scheduler import run_scheduler

# Every worker receives every message. Workers divide a run's chunks through the database.
_QUEUE = Broadcast("evalworks.runs", queue="evalworks.runs")  # type: ignore[no-untyped-call]
_TIMEOUT_SECONDS, _REPLY_TIMEOUT_SECONDS = 3, 2

# Celery would prefer CELERY_* variables to these settings, but they belong to the user's
# application.
for _name in [name for name in os.environ if name.startswith("CELERY_")]:
    del os.environ[_name]


def _add_tls_defaults(url: str) -> str:
    """Enable certificate verification in a rediss:// `url` that does not configure it.

    Kombu's default is CERT_NONE, and any `ssl_*` parameter in the URL replaces `broker_use_ssl`.
    """
    if not url.lower().startswith("rediss://"):
        return url
    address, _, query = url.partition("?")
    defaults = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"}
    return f"{address}?{urlencode(defaults | dict(parse_qsl(query)))}"


app = Celery("evalworks", set_as_current=False, fixups=[])
app.conf.update(
    broker_url=_add_tls_defaults(settings.EVALWORKS_BROKER_URL),
    broker_connection_max_retries=None,
    broker_connection_retry_on_startup=True,
    broker_channel_error_retry=True,
    broker_connection_timeout=_TIMEOUT_SECONDS,
    broker_transport_options={
        "socket_timeout": _TIMEOUT_SECONDS,
        "socket_connect_timeout": _TIMEOUT_SECONDS,
        # The user's own Celery may share this Redis, so keys and the control exchange are
        # namespaced.
        "unacked_key": "evalworks.unacked",
        "unacked_index_key": "evalworks.unacked_index",
        "unacked_mutex_key": "evalworks.unacked_mutex",
    },
    control_exchange="evalworks",
    task_publish_retry=False,
    task_queues=[_QUEUE],
    # A publisher that has not declared the exchange treats it as direct, and sends nothing.
    task_routes={"evalworks.work_on_run": {"queue": _QUEUE, "declare": [_QUEUE.exchange]}},
    task_ignore_result=True,
    worker_cancel_long_running_tasks_on_connection_loss=False,
    worker_enable_prefetch_count_reduction=False,
    worker_hijack_root_logger=False,
    worker_redirect_stdouts=False,
)


@app.task(name="evalworks.work_on_run")  # type: ignore[untyped-decorator]
def work_on_run(run_id: int) -> None:
    run_scheduler.submit_runs(run_id)


def check_broker_url() -> None:
    """Raise InvalidInputError for an invalid broker URL. Celery's would quote the password."""
    with suppress(ValueError):
        url = urlsplit(settings.EVALWORKS_BROKER_URL)
        is_redis_url = url.scheme in ("redis", "rediss") and url.hostname and url.port != 0
        if is_redis_url and re.fullmatch(r"/?\d*", url.path) and not url.fragment:
            _check_cert_reqs(dict(parse_qsl(url.query)).get("ssl_cert_reqs", "required"))
            return
    raise InvalidInputError(
        "Set EVALWORKS_BROKER_URL to the address of Redis, such as redis://127.0.0.1:6379/0. "
        "Percent-encode any / ? # or @ in its password.",
        code="invalid_broker_url",
    )


def _check_cert_reqs(value: str) -> None:
    try:
        parse_ssl_cert_reqs(value)
    except KeyError:
        message = "EVALWORKS_BROKER_URL: ssl_cert_reqs must be required or none."
        raise InvalidInputError(message, code="invalid_cert_reqs") from None


class BrokerUnavailableError(Exception):
    pass


def get_installation_identity() -> dict[str, str]:
    """Return the values that a server and its workers must share. They reveal no secret."""
    # A database can have many URLs, so it is identified by the time of its first migration.
    migration_times = MigrationRecorder.Migration.objects.order_by("pk").values_list(
        "applied", flat=True
    )
    key_digest = salted_hmac("evals_project.identity", "", algorithm="sha256").hexdigest()
    return {
        "version": version("evalworks"),
        "database": migration_times[0].isoformat(),
        "secret key": key_digest[:16],
    }


def fetch_worker_identities() -> dict[str, Any]:
    """Return the identity of each worker that replies within the timeout, by worker name."""
    try:
        with app.connection_for_write() as broker:
            broker.ensure_connection(max_retries=0)
            replies = app.control.broadcast(
                "identity", connection=broker, reply=True, timeout=_REPLY_TIMEOUT_SECONDS
            )
    except (OperationalError, RedisError) as error:
        raise BrokerUnavailableError(f"Redis did not respond: {error}") from None
    return {name: identity for reply in replies for name, identity in reply.items()}
