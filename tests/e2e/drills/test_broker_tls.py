"""`rediss://` against a TLS Redis on loopback, whose certificate is for 127.0.0.1 only."""

import subprocess

import pytest
from celery import Celery
from kombu.exceptions import OperationalError

from engine.core.exceptions import InvalidInputError
from evals_project.celery import _add_tls_defaults, check_broker_url
from tests.support.service_processes import RedisServer
from tests.support.services import allocate_port
from tests.support.site import Site


@pytest.fixture(scope="module")
def tls_redis(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tls")
    certificate, key, port = directory / "certificate.pem", directory / "key.pem", allocate_port()
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True)
    server = RedisServer(
        *("--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-cert-file", certificate, "--tls-key-file", key),
    )
    yield {"port": port, "certificate": certificate}
    server.kill_server()


def connect_broker(url):
    app = Celery(broker=_add_tls_defaults(url), set_as_current=False, fixups=[])
    with app.connection_for_write() as broker:
        return broker.ensure_connection(max_retries=0).default_channel.client.ping()


@pytest.mark.parametrize(
    "url",
    [
        "rediss://127.0.0.1:{port}/0",
        "rediss://127.0.0.1:{port}/0?ssl_check_hostname=false",
        "rediss://localhost:{port}/0?ssl_ca_certs={certificate}",
    ],
)
def test_untrusted_certificate_or_wrong_hostname_is_rejected(tls_redis, url):
    with pytest.raises(OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
        connect_broker(url.format(**tls_redis))


@pytest.mark.parametrize("query", ["ssl_ca_certs={certificate}", "ssl_cert_reqs=none"])
def test_url_can_set_ca_or_disable_verification(tls_redis, query):
    assert connect_broker(("rediss://127.0.0.1:{port}/0?" + query).format(**tls_redis))


def test_worker_verifies_certificate_by_default(tls_redis, tmp_path):
    site = Site(tmp_path, EVALWORKS_BROKER_URL="rediss://127.0.0.1:{port}/0".format(**tls_redis))

    assert "CERTIFICATE_VERIFY_FAILED" in site("worker", "--check", exit_code=3)


def test_unknown_verification_mode_is_rejected(settings):
    settings.EVALWORKS_BROKER_URL = "rediss://127.0.0.1/0?ssl_cert_reqs=yes"

    with pytest.raises(InvalidInputError, match="ssl_cert_reqs"):
        check_broker_url()
