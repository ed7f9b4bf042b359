import re
from contextlib import closing

import pytest

from tests.support.runs import build_live_suite, build_recorded_suite
from tests.support.site import Site

OTHER_KEY_ENV = {"EVALWORKS_SECRET_KEY": "another-" + "y" * 40}


def test_doctor_in_new_directory_passes_and_creates_nothing(tmp_path):
    with closing(Site(tmp_path, EVALWORKS_SECRET_KEY="")) as site:
        assert re.search(r"^note +Database .*SQLite", site("doctor"), re.M)
        assert not site.home.exists()


def test_doctor_reports_missing_keys_and_stalled_runs_without_model_calls(sqlite_site, workload):
    sqlite_site.env |= {"EVALWORKS_LEASE_SECONDS": "0.01", "OPENAI_API_KEY": "dummy-value"}
    sqlite_site.run_action("register_provider", "saved", {"base_url": workload.url}, "dummy-value")
    idle_key = sqlite_site.enqueue_run(
        build_live_suite(workload.url, "yes", provider={"api_key_env": "UNSET_KEY"})
    )
    abandoned_key = sqlite_site.enqueue_run(build_recorded_suite("yes", name="other"))
    with sqlite_site.connect_database() as connection, connection:
        connection.execute(
            "UPDATE runs_run SET owner_id = 'elsewhere 1 0' WHERE key = ?", [abandoned_key]
        )

    output = sqlite_site("doctor")

    assert re.search(r'warning +Provider keys +"suite".*\s+Fix: .*UNSET_KEY', output)
    assert re.search(rf"warning +Runs .*{idle_key[:8]}.*\s+Fix: .*cancel {idle_key[:8]}", output)
    assert f"Fix: evalworks resume {abandoned_key[:8]}" in output
    assert "OPENAI_API_KEY" in output
    assert "dummy-value" not in output
    assert workload.call_count == 0
    other_key_output = sqlite_site("doctor", env=OTHER_KEY_ENV, exit_code=3)
    assert re.search(r'problem +Stored keys .*"saved".*\s+Fix: .*SECRET_KEY', other_key_output)


@pytest.mark.parametrize(
    ("change", "pattern", "exit_code"),
    [
        ("DELETE FROM django_migrations WHERE app = 'runs'", "warning +Database .*migrations", 0),
        (
            "INSERT INTO django_migrations VALUES (NULL, 'runs', '9999_new', 0)",
            "problem +Database .*newer",
            3,
        ),
    ],
    ids=["behind", "ahead"],
)
def test_doctor_reports_migrations_without_applying_them(sqlite_site, change, pattern, exit_code):
    with sqlite_site.connect_database() as connection, connection:
        connection.execute(change)
    before = sqlite_site.fetch_rows("SELECT * FROM django_migrations")

    assert re.search(pattern, sqlite_site("doctor", exit_code=exit_code))
    assert sqlite_site.fetch_rows("SELECT * FROM django_migrations") == before


def test_doctor_reports_every_problem_without_passwords(celery_site, postgres, redis):
    redis.kill_server()
    (celery_site.directory / "file").touch()
    invalid_environment = {
        "EVALWORKS_HOME": str(celery_site.directory / "file" / "home"),
        "EVALWORKS_SECRET_KEY": "dummy-value",
        "EVALWORKS_DATABASE_URL": postgres.get_url().replace(postgres.password, "dummy-value"),
        "EVALWORKS_BROKER_URL": redis.url.replace("//", "//:dummy-value@"),
    }

    output = celery_site("doctor", env=invalid_environment, exit_code=3)

    problems = re.findall(r"^problem +(\w+).*\n +Fix: ", output, re.M)
    assert problems == ["Disk", "Secret", "Database", "Broker"]
    assert "dummy-value" not in output


def test_doctor_reports_misconfigured_worker(celery_site, sqlite_site):
    assert re.search(r"problem +Workers +No worker", celery_site("doctor", exit_code=3))
    [worker] = sqlite_site.start_workers(
        1, env=OTHER_KEY_ENV | {"EVALWORKS_BROKER_URL": celery_site.env["EVALWORKS_BROKER_URL"]}
    )

    output = celery_site("doctor", exit_code=3)

    assert re.findall(rf"{worker.pid}@\S+ .*(database|secret key)\.", output) == [
        "database",
        "secret key",
    ]
    assert re.search(r"Warning: .*evalworks.sqlite3.*EVALWORKS_DATABASE_URL", worker.read_output())


@pytest.mark.parametrize("url", ["", "redis://:dummy/value@127.0.0.1/0", "redis://127.0.0.1/first"])
def test_worker_rejects_invalid_broker_url(sqlite_site, url):
    output = sqlite_site("worker", env={"EVALWORKS_BROKER_URL": url}, exit_code=2)

    assert "Set EVALWORKS_BROKER_URL" in output
    assert "dummy" not in output
