"""The entry point for an external WSGI server: `evals_project.wsgi:application`."""

import atexit
import threading
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIEnvironment

from django.db import connections

from evals_project import boot
from evals_project.proxy import create_wsgi_application
lazy from runs.execution.scheduler import run_scheduler
lazy from runs.tasks import enqueue_run
lazy from webhooks.tasks import start_delivery_thread

boot.initialize_installation()
_django_application = create_wsgi_application()
# The server may fork after importing this, and neither a connection nor a thread survives that.
connections.close_all()
_first_request_lock = threading.Lock()


def application(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    if _first_request_lock.acquire(blocking=False):
        run_scheduler.start_polling(enqueue_run)
        atexit.register(run_scheduler.stop_executors)
        start_delivery_thread()
    return _django_application(environ, start_response)
