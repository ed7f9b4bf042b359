"""API rows. A row named "api:..." is requested with a bearer token and a JSON body."""

from engine.assertions import parse_assertion
from policies.services import create_policy_version
from runs.lifecycle.transitions import cancel_run
from suites.models import RegisteredProvider, RegisteredTarget
from suites.services.cases import save_case
from suites.services.suites import create_suite, save_assertion
from tests.support.api import MultipartForm
from tests.support.review import build_human_suite, override_score
from tests.support.runs import build_pass_rate_policy, build_recorded_suite
from tests.support.web import AccessRule

CHECK = {"type": "contains", "value": "yes"}
POLICY = {"definition": build_pass_rate_policy(1)}
REVIEW = {"case": "c1", "rationale": "Fine."}


def make_suite_args_factory(*extra_args, target=None):
    def create_args():
        suite = create_suite(settings={"name": "suite", "target": target})
        save_assertion(suite=suite, assertion=parse_assertion(CHECK))
        save_case(suite=suite, raw_case={"id": "c1", "input": "q", "output": "yes"})
        create_policy_version(suite=suite, **POLICY)
        return ["suite", *extra_args]

    return create_args


def create_run_request():
    return {"suite": make_suite_args_factory()()[0]}


def make_finished_run_args_factory(*extra_args, content=None):
    def create_args(run_suite, background_execution):
        return [run_suite(content or build_recorded_suite("yes")).key, *extra_args]

    return create_args


def create_queued_run_args(queue_suite):
    return [queue_suite(build_recorded_suite("yes")).key]


def create_cancelled_run_args(queue_suite, background_execution):
    cancel_run(run=(run := queue_suite(build_recorded_suite("yes"))))
    return [run.key]


def create_own_review_args(run_suite, user, user_factory):
    author = user if user and user.role != "viewer" else user_factory("reviewer", "author")
    run = run_suite(build_recorded_suite("yes"))
    return [run.key, override_score(author, run, 0, "contains").pk]


def create_provider_args(mock_provider):
    return [
        RegisteredProvider.objects.create(name="gw", settings={"base_url": mock_provider.url}).name
    ]


def create_target_args(mock_provider):
    return [RegisteredTarget.objects.create(name="bot", settings={"url": mock_provider.url}).name]


def build_row(name, minimum_role, method="get", args=(), data=None):
    return AccessRule(f"api:{name}", minimum_role, method, args, data)


def build_run_row(name, minimum_role, method="get", data=None, args=None):
    return AccessRule(
        f"api:{name}",
        minimum_role,
        method,
        args or make_finished_run_args_factory(),
        data,
        transaction=True,
    )


MODEL = {"model": "openai/small"}
ROWS = [
    build_row("me", "viewer"),
    build_row("schema", "anonymous"),
    build_row("docs", "anonymous"),
    build_row("suites", "viewer"),
    build_row("suites", "editor", "post", data={"name": "new"}),
    build_row("suite", "viewer", args=make_suite_args_factory()),
    build_row("suite", "editor", "patch", make_suite_args_factory(), {"archived": True}),
    build_row("readiness", "viewer", args=make_suite_args_factory()),
    build_row("suite_file", "viewer", args=make_suite_args_factory()),
    build_row("assertions", "viewer", args=make_suite_args_factory()),
    build_row("assertions", "editor", "post", make_suite_args_factory(), CHECK),
    build_row("assertion", "viewer", "get", make_suite_args_factory("contains")),
    build_row("assertion", "editor", "put", make_suite_args_factory("contains"), CHECK),
    build_row("assertion", "editor", "delete", make_suite_args_factory("contains")),
    build_row("cases", "viewer", args=make_suite_args_factory()),
    build_row("cases", "editor", "post", make_suite_args_factory(), {"input": "new"}),
    build_row("case", "viewer", args=make_suite_args_factory("c1")),
    build_row("case", "editor", "put", make_suite_args_factory("c1"), {"input": "new"}),
    build_row("case", "editor", "delete", make_suite_args_factory("c1")),
    build_row(
        "bulk_cases", "editor", "post", make_suite_args_factory(), {"cases": [{"input": "new"}]}
    ),
    build_row("case_file", "viewer", args=make_suite_args_factory()),
    build_row(
        "case_file",
        "editor",
        "post",
        make_suite_args_factory(),
        lambda: MultipartForm.from_file("cases.csv", b"input\nnew\n"),
    ),
    build_row("prompts", "viewer", args=make_suite_args_factory()),
    build_row(
        "prompts",
        "editor",
        "post",
        make_suite_args_factory(target=MODEL),
        {"prompt": "Say {{input}}"},
    ),
    build_row("prompt_use", "editor", "post", make_suite_args_factory(1, target=MODEL)),
    build_row("policies", "viewer", args=make_suite_args_factory()),
    build_row("policies", "editor", "post", make_suite_args_factory(), POLICY),
    build_row("latest_policy", "viewer", args=make_suite_args_factory()),
    build_row("policy", "viewer", args=make_suite_args_factory(1)),
    build_row("backtest", "viewer", "post", make_suite_args_factory(), POLICY),
    build_row("validate_policy", "viewer", "post", data=POLICY),
    build_row("runs", "viewer"),
    build_row("runs", "editor", "post", data=create_run_request),
    build_row("estimate", "editor", "post", data=create_run_request),
    build_run_row("run", "viewer", args=create_queued_run_args),
    build_run_row("run", "admin", "delete"),
    build_run_row("gate_history", "viewer", args=create_queued_run_args),
    build_run_row("results", "viewer", args=create_queued_run_args),
    build_run_row("result", "viewer", args=make_finished_run_args_factory("c1")),
    build_run_row("export", "viewer", args=create_queued_run_args),
    build_run_row("evaluate_policy", "viewer", "post", POLICY, create_queued_run_args),
    build_run_row("cancel", "editor", "post", args=create_queued_run_args),
    build_run_row("resume", "editor", "post", args=create_cancelled_run_args),
    build_run_row("retry", "editor", "post", {"cases": ["c1"]}),
    build_run_row("regrade", "editor", "post"),
    build_run_row("pin", "editor", "post"),
    build_run_row("pin", "editor", "delete", args=create_queued_run_args),
    build_run_row("reviews", "viewer", args=create_queued_run_args),
    build_run_row(
        "reviews",
        "reviewer",
        "post",
        REVIEW | {"assertion": "brand", "rating": 5},
        make_finished_run_args_factory(content=build_human_suite("a")),
    ),
    build_run_row("review", "reviewer", "delete", args=create_own_review_args),
    build_run_row("queue", "reviewer", args=create_queued_run_args),
    build_run_row("overrides", "reviewer", "post", REVIEW | {"assertion": "contains", "score": 0}),
    build_run_row("regression", "editor", "post", {"case": "c1"}),
    build_row("recusal", "reviewer", "post", make_suite_args_factory()),
    build_row("evaluator_settings", "viewer"),
    build_row("evaluator_settings", "admin", "patch", data={"pii": False}),
    build_row("live_test", "editor", "post", data={"assertion": CHECK, "case": {"output": "yes"}}),
    build_row("connections", "editor"),
    build_row("providers", "admin"),
    build_row("providers", "admin", "post", data={"name": "openai"}),
    build_row("provider", "admin", args=create_provider_args),
    build_row("provider", "admin", "patch", create_provider_args, {"key": "new"}),
    build_row("provider", "admin", "delete", create_provider_args),
    build_row("provider_test", "admin", "post", create_provider_args, {"model": "small"}),
    build_row("targets", "admin"),
    build_row(
        "targets",
        "admin",
        "post",
        data=lambda mock_provider: {"name": "b", "settings": {"url": mock_provider.url}},
    ),
    build_row("target", "admin", args=create_target_args),
    build_row(
        "target",
        "admin",
        "put",
        create_target_args,
        lambda mock_provider: {"url": mock_provider.url},
    ),
    build_row("target", "admin", "delete", create_target_args),
    build_row("target_test", "admin", "post", create_target_args),
]
