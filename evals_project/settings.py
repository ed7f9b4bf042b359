"""Django settings, read only from EVALWORKS_* environment variables."""

import math
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from django.utils.csp import CSP
lazy import dj_database_url

from engine.core.exceptions import InvalidInputError
from engine.core.limits import MAX_FIELD_CHARS

_PUBLIC_URL_PATTERN = (
    r"(https?)://([a-z0-9.-]+|\[[a-f0-9:]+\])(?::(\d{1,5}))?((?:/[\w~-][\w.~-]*)*)/?"
)
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
# Templates and static files are inside this package in a wheel, and beside it in a checkout.
_ASSET_DIRECTORY = (
    _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "templates").is_dir() else _PACKAGE_DIRECTORY.parent
)


EVALWORKS_HOME = Path(os.environ.get("EVALWORKS_HOME") or ".evalworks").expanduser().resolve()
EVALWORKS_BROKER_URL = os.environ.get("EVALWORKS_BROKER_URL", "")
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
# If this is empty, `ensure_secret_key` fills it from a file.
SECRET_KEY = os.environ.get("EVALWORKS_SECRET_KEY", "")

ROOT_URLCONF = "evals_project.urls"
APPEND_SLASH = False
# A form percent-encodes a character as up to twelve bytes. Uploaded files are not counted.
DATA_UPLOAD_MAX_MEMORY_SIZE = 12 * MAX_FIELD_CHARS

AUTH_USER_MODEL = "accounts.User"
AUTHENTICATION_BACKENDS = ["accounts.backends.RoleBackend"]
LOGIN_URL = LOGOUT_REDIRECT_URL = "accounts:login"
CSRF_COOKIE_HTTPONLY = True
SECURE_CSP = {
    "default-src": [CSP.NONE],
    "script-src": [CSP.SELF],
    "style-src": [CSP.SELF],
    # `data:` is for the icons inside the stylesheet.
    "img-src": [CSP.SELF, "data:"],
    "connect-src": [CSP.SELF],
    "form-action": [CSP.SELF],
    "base-uri": [CSP.NONE],
    "frame-ancestors": [CSP.NONE],
}
MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"
FORM_RENDERER = "evals_project.assets.FormRenderer"
STATICFILES_DIRS = [_ASSET_DIRECTORY / "static"]
STORAGES = {
    "default": {"BACKEND": "django.core.files.storage.FileSystemStorage"},
    "staticfiles": {"BACKEND": "evals_project.assets.VersionedStorage"},
}
# Files are served from where they are installed, so there is no collectstatic step.
WHITENOISE_USE_FINDERS = True
WHITENOISE_MAX_AGE = 365 * 24 * 3600

USE_I18N = False
USE_TZ = True
TIME_ZONE = "UTC"


class PublicUrl(NamedTuple):
    origin: str = ""
    host: str = ""
    prefix: str = ""


def parse_public_url(text: str) -> PublicUrl:
    if not text.strip():
        return PublicUrl()
    match = re.fullmatch(_PUBLIC_URL_PATTERN, text.strip(), re.IGNORECASE | re.ASCII)
    if not match:
        raise InvalidInputError(
            "EVALWORKS_PUBLIC_URL must be a scheme, a host and an optional plain path, "
            "such as https://tools.example.com/evals.",
            code="invalid_setting",
        )
    scheme, host, port = match[1].lower(), match[2].lower(), match[3]
    # Match the form of a browser's Origin header, which the CSRF check compares with it.
    suffix = f":{port}" if port and port != _DEFAULT_PORTS[scheme] else ""
    return PublicUrl(f"{scheme}://{host}{suffix}", host, match[4])


def _read_positive_number(name: str, default: float) -> float:
    with suppress(ValueError):
        if 0 < (value := float(os.environ.get(name) or default)) < math.inf:
            return value
    raise InvalidInputError(
        f"{name} must be a number above 0, such as {default}.", code="invalid_setting"
    )


EVALWORKS_LEASE_SECONDS = _read_positive_number("EVALWORKS_LEASE_SECONDS", 30)
EVALWORKS_API_REQUESTS_PER_MINUTE = math.ceil(
    _read_positive_number("EVALWORKS_API_REQUESTS_PER_MINUTE", 6000)
)
_PUBLIC_URL = parse_public_url(os.environ.get("EVALWORKS_PUBLIC_URL", ""))
# The public scheme and host, or "" if there is no proxy. Append `reverse(...)` to build a link.
EVALWORKS_ORIGIN = _PUBLIC_URL.origin


_DATABASE_OPTIONS: dict[str, dict[str, Any]] = {
    "django.db.backends.sqlite3": {
        "transaction_mode": "IMMEDIATE",
        "timeout": 60,
        # FULL, so that a power failure loses no committed answer or review.
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
    },
    # Without these, a connection to an unreachable server blocks for many minutes.
    "django.db.backends.postgresql": {
        "connect_timeout": 20,
        "keepalives_idle": 20,
        "keepalives_interval": 5,
    },
}


def _build_database_settings() -> dict[str, Any]:
    database: dict[str, Any] = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": EVALWORKS_HOME / "evalworks.sqlite3",
        "CONN_MAX_AGE": 600,
    }
    if url := os.environ.get("EVALWORKS_DATABASE_URL"):
        try:
            database = dict(dj_database_url.parse(url, conn_max_age=600, conn_health_checks=True))
        except ValueError:
            database = {"ENGINE": None}
    if (options := _DATABASE_OPTIONS.get(database["ENGINE"])) is None:
        raise InvalidInputError(
            "EVALWORKS_DATABASE_URL must be postgres://USER:PASSWORD@HOST:5432/NAME.",
            code="invalid_setting",
        )
    return database | {"OPTIONS": {**options, **database.get("OPTIONS", {})}}


DATABASES = {"default": _build_database_settings()}

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django.forms",
    "django_htmx",
    "accounts",
    "suites",
    "policies",
    "runs",
    "review",
    "webhooks",
    "dashboard",
    "api",
    "drf_spectacular_sidecar",
]
MIDDLEWARE = [
    "evals_project.middleware.CompressionMiddleware",
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.csp.ContentSecurityPolicyMiddleware",
    "evals_project.middleware.add_cache_headers",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "api.errors.convert_errors_to_json",
    "django.middleware.common.CommonMiddleware",
    "evals_project.middleware.normalize_url",
    "dashboard.middleware.IdempotentFormMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "accounts.http.SignInRequiredMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "dashboard.middleware.BlindReviewMiddleware",
]
ALLOWED_HOSTS = [_PUBLIC_URL.host] if _PUBLIC_URL.host else [".localhost", "127.0.0.1", "[::1]"]
FORCE_SCRIPT_NAME = _PUBLIC_URL.prefix or None
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}", "OPTIONS": options}
    for name, options in {
        "MinimumLengthValidator": {"min_length": 10},
        "CommonPasswordValidator": {},
        "UserAttributeSimilarityValidator": {},
    }.items()
]
LOGIN_REDIRECT_URL = f"{_PUBLIC_URL.prefix}/"

# Cookies ignore ports, so on localhost the names must differ from those of other applications and
# of Evalworks installations in other directories.
_INSTALLATION_HASH = zlib.crc32(
    os.fsencode(_PUBLIC_URL.origin + _PUBLIC_URL.prefix or EVALWORKS_HOME)
)
SESSION_COOKIE_NAME = f"evalworks_session_{_INSTALLATION_HASH:08x}"
CSRF_COOKIE_NAME = f"evalworks_csrf_{_INSTALLATION_HASH:08x}"
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = _PUBLIC_URL.prefix or "/"
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = _PUBLIC_URL.origin.startswith("https:")

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_ASSET_DIRECTORY / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "dashboard.review.presenters.get_review_context",
            ]
        },
    }
]

STATIC_URL = f"{_PUBLIC_URL.prefix}/static/"

# DRF is not in INSTALLED_APPS, so only a server imports it.
REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["api.authentication.BearerAuthentication"],
    "DEFAULT_PARSER_CLASSES": ["api.renderers.JsonParser"],
    "DEFAULT_RENDERER_CLASSES": ["api.renderers.JsonRenderer"],
    "DEFAULT_THROTTLE_CLASSES": ["api.limits.TokenRateThrottle"],
    "DEFAULT_METADATA_CLASS": None,
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
    "EXCEPTION_HANDLER": "api.errors.handle_exception",
    "URL_FORMAT_OVERRIDE": None,
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Evalworks",
    "DESCRIPTION": "Send `Authorization: Bearer TOKEN`. A null metric was not measured.",
    "VERSION": "1",
    "OAS_VERSION": "3.1.0",
    "SERVERS": [{"url": _PUBLIC_URL.origin + _PUBLIC_URL.prefix or "/"}],
    "TAGS": [{"name": name} for name in ("suites", "cases", "assertions", "policies", "runs")],
    "COMPONENT_SPLIT_PATCH": False,
    "POSTPROCESSING_HOOKS": ["api.schema.finalize_document"],
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "django": {"level": "ERROR"},
        "waitress.queue": {"level": "ERROR"},
        # The credential libraries log token endpoints' responses and signatures, unmasked.
        **{name: {"level": "CRITICAL"} for name in ("azure", "botocore", "google.auth", "msal")},
    },
}
