"""The product's settings, with a temporary EVALWORKS_HOME and the selected test database."""

import atexit
import os
import shutil
import tempfile

# Tests must not access a developer's data or use their API keys.
for name in list(os.environ):
    is_product_setting = name.startswith("EVALWORKS_") and not name.startswith("EVALWORKS_TEST_")
    if (
        is_product_setting
        or name.endswith(("_API_KEY", "_BASE_URL", "_ENDPOINT"))
        or name.startswith(("AWS_", "AZURE_", "GOOGLE_"))
        or name == "OLLAMA_HOST"
    ):
        del os.environ[name]

# Keep the cloud SDKs' default credential chains, in subprocesses too, away from metadata services.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    CLOUDSDK_CONFIG=os.devnull,
    NO_GCE_CHECK="true",
    AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
)
os.environ["EVALWORKS_HOME"] = tempfile.mkdtemp(prefix="evalworks-test-")
os.environ["EVALWORKS_SECRET_KEY"] = "only-for-tests-" + "x" * 40
atexit.register(shutil.rmtree, os.environ["EVALWORKS_HOME"], ignore_errors=True)
ON_POSTGRES = os.environ.get("EVALWORKS_TEST_DATABASE") == "postgres"
if ON_POSTGRES and os.environ.get("EVALWORKS_TEST_POSTGRES_URL"):
    os.environ["EVALWORKS_DATABASE_URL"] = os.environ["EVALWORKS_TEST_POSTGRES_URL"]

from evals_project.settings import *  # noqa: E402, F403
from evals_project.settings import DATABASES, EVALWORKS_HOME  # noqa: E402

# SQLite uses a file, because the executor's writer and the live server run on other threads.
DATABASES["default"]["TEST"] = {
    "NAME": f"evalworks_test_{os.getpid()}"
    if "EVALWORKS_DATABASE_URL" in os.environ
    else str(EVALWORKS_HOME / "test.sqlite3")
}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
if not ON_POSTGRES:
    # Tests need no durability, and fsync would add minutes.
    DATABASES["default"]["OPTIONS"]["init_command"] += "; PRAGMA synchronous=OFF"
