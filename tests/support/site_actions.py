"""Actions on an installation's database, which `Site.run_action` runs in a subprocess."""

import json
import sys
from pathlib import Path

lazy from django.conf import settings
lazy from django.test import Client

from evals_project import boot
lazy from accounts.models import User
lazy from accounts.secrets import encrypt_secret
lazy from engine.core.settings import Options, Sampling
lazy from runs.gates.services import compute_gate_and_summary
lazy from runs.lifecycle.creation import RunOrigin
lazy from runs.models import AnswerRecord, GradeRecord, Outcome, Run
lazy from runs.preflight.drafts import create_run_from_draft, open_draft
lazy from runs.results.aggregates import RunAggregate
lazy from runs.results.records import FinishedCase, load_current_samples
lazy from suites.models import RegisteredProvider

CSRF_TOKEN = "t" * 32


def create_queued_run(path, options):
    """Create a run as the dashboard does, but publish no broker message."""
    with open_draft(Path(path)) as draft:
        return create_run_from_draft(
            draft=draft, options=Options(**options), origin=RunOrigin()
        ).key


def recompute_summary(key):
    """Return the run's stored summary and one recomputed from its rows, without its aggregates."""
    run, aggregate = Run.objects.get(key=key), RunAggregate()
    sampling, statuses = Sampling.model_validate(run.plan["sampling"]), []
    for position, samples in load_current_samples(run.pk, range(run.case_count)).items():
        aggregate.add_case(case := FinishedCase.from_samples(position, samples, sampling))
        statuses.append([position, case.status])
    outcomes = Outcome.current.filter(run=run).order_by("position")
    return {
        "state": run.state,
        "summary": run.summary,
        "recounted": compute_gate_and_summary(run, aggregate)[1],
        "outcomes": list(outcomes.values_list("position", "status")),
        "statuses": statuses,
        "samples": run.case_count * sampling.samples,
        "answers": AnswerRecord.objects.filter(run=run).count(),
        "grades": GradeRecord.objects.filter(run=run).count(),
    }


def sign_in():
    """Return the Cookie header of an admin's session."""
    client = Client()
    client.force_login(User.objects.create_user("admin", role="admin"))
    client.cookies[settings.CSRF_COOKIE_NAME] = CSRF_TOKEN
    return "; ".join(f"{name}={cookie.value}" for name, cookie in client.cookies.items())


def register_provider(name, settings, key):
    RegisteredProvider.objects.create(
        name=name, settings=settings, encrypted_key=encrypt_secret(key)
    )


if __name__ == "__main__":
    boot.initialize_installation()
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
