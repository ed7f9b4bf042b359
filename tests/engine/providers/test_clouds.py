import pytest

from engine.core.exceptions import InvalidInputError
from engine.core.spec import validate_model
from engine.core.usage import Usage
from engine.plan import Plan
from engine.providers.clouds import CLOUDS, Aws
from engine.providers.routing import get_model_status, resolve_route
from engine.providers.settings import Provider

VERTEX_PATH = "v1/projects/p/locations/{}/publishers/google/models/m:generateContent"
REGIONAL_VERTEX_HOST = "europe-west4-aiplatform.googleapis.com"
PRIVATE_BEDROCK = "https://vpce-1.bedrock-runtime.eu-west-3.vpce.amazonaws.com"


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        (
            {"kind": "bedrock", "region": "us-east-1"},
            "bedrock-runtime.us-east-1.amazonaws.com/model/m/converse",
        ),
        (
            {"kind": "vertex", "project": "p"},
            f"aiplatform.googleapis.com/{VERTEX_PATH.format('global')}",
        ),
        (
            {"kind": "vertex", "project": "p", "region": "eu"},
            f"aiplatform.eu.rep.googleapis.com/{VERTEX_PATH.format('eu')}",
        ),
        (
            {"kind": "vertex", "project": "p", "region": "us-east5"},
            f"us-east5-aiplatform.googleapis.com/{VERTEX_PATH.format('us-east5')}",
        ),
        (
            {"kind": "vertex", "project": "p", "base_url": f"https://{REGIONAL_VERTEX_HOST}"},
            f"{REGIONAL_VERTEX_HOST}/{VERTEX_PATH.format('europe-west4')}",
        ),
    ],
)
def test_settings_select_the_endpoint(settings, url):
    assert resolve_route("own/m", {"own": Provider(**settings)}).url == f"https://{url}"


@pytest.mark.parametrize(
    ("kind", "variable", "value"),
    [
        ("bedrock", "AWS_REGION", ""),
        ("bedrock", "AWS_REGION", "example.invalid/"),
        ("vertex", "GOOGLE_CLOUD_PROJECT", ""),
        ("vertex", "GOOGLE_CLOUD_LOCATION", "example.invalid/"),
    ],
)
def test_unusable_variable_is_named(kind, variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)

    error = get_model_status(f"{kind}/m", {}).error

    assert error["type"] == "provider_not_found"
    assert variable in error["message"]


def test_signing_region_comes_from_the_host_before_the_environment(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    assert Aws().get_region(Provider(), PRIVATE_BEDROCK) == "eu-west-3"


def test_bedrock_region_falls_back_to_the_profile(tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[default]\nregion=us-west-2\n[profile work]\nregion=eu-west-3"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    assert Aws().get_region(Provider()) == "us-west-2"
    assert Aws().get_region(Provider(profile="work")) == "eu-west-3"
    error = get_model_status("bedrock/m", {"bedrock": Provider(profile="absent")}).error
    assert "ProfileNotFound" in error["message"]


def test_model_name_cannot_select_a_project_or_location():
    reference = "vertex/projects/other/locations/eu/publishers/google/models/m"
    status = get_model_status(reference, {"vertex": Provider(project="p")})
    assert status.error["type"] == "provider_not_found"


def test_status_reports_a_missing_signing_region():
    provider = Provider(base_url="http://127.0.0.1:1", sign_in=True)
    assert "AWS_REGION" in get_model_status("bedrock/m", {"bedrock": provider}).error["message"]


@pytest.mark.parametrize(
    ("kind", "host", "is_owned"),
    [
        ("bedrock", "bedrock-runtime-fips.us-gov-west-1.amazonaws.com", True),
        ("bedrock", "bedrock-runtime.ap-southeast-2.api.aws", True),
        ("bedrock", "example.execute-api.us-east-1.amazonaws.com", False),
        ("bedrock", "bedrock-runtime.us-east-1.elb.amazonaws.com", False),
        ("bedrock", "bedrock-runtime.s3.amazonaws.com", False),
        ("vertex", "northamerica-northeast1-aiplatform.googleapis.com", True),
        ("vertex", "us-central1-aiplatform-example.p.googleapis.com", True),
        ("vertex", "aiplatform.storage.googleapis.com", False),
    ],
)
def test_cloud_owns_only_the_hosts_of_its_model_api(kind, host, is_owned):
    assert CLOUDS[kind].owns_url(f"https://{host}") == is_owned


@pytest.mark.parametrize(
    ("settings", "should_sign_in"),
    [
        ({"base_url": "https://team.openai.azure.com"}, True),
        ({"base_url": "http://team.openai.azure.com"}, False),
        ({"base_url": "https://team.openai.azure.com.example.invalid"}, False),
        ({"base_url": "https://example.invalid", "sign_in": True}, True),
        ({"base_url": "https://team.openai.azure.com", "sign_in": False}, False),
        ({"base_url": "https://team.openai.azure.com", "api_key_env": "KEY"}, False),
        ({"base_url": "https://team.openai.azure.com", "headers": {"API-Key": "${KEY}"}}, False),
    ],
)
def test_cloud_credentials_go_only_to_the_cloud_by_default(settings, should_sign_in, monkeypatch):
    monkeypatch.setenv("KEY", "example")
    route = resolve_route("azure/m", {"azure": Provider(**settings)})
    assert (route.cloud is not None) == should_sign_in


@pytest.mark.parametrize("name", ["bedrock", "vertex"])
def test_provider_that_predates_its_built_in_name_keeps_its_format(name):
    route = resolve_route(f"{name}/m", {name: Provider(base_url=f"{PRIVATE_BEDROCK}/openai/v1")})
    assert (route.url, route.cloud) == (f"{PRIVATE_BEDROCK}/openai/v1/chat/completions", None)


def test_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(Aws, "library", "uninstalled_package.module")

    error = get_model_status("bedrock/m", {"bedrock": Provider(region="us-east-1")}).error

    assert error["type"] == "missing_key"
    assert "evalworks[bedrock]" in error["message"]


@pytest.mark.parametrize(
    ("reference", "settings", "cost_usd"),
    [
        ("bedrock/global.anthropic.claude-haiku-4-5-20251001-v1:0", {"region": "us-east-1"}, 0.006),
        (
            "bedrock/eu.anthropic.claude-haiku-4-5-20251001-v1:0",
            {"kind": "bedrock", "base_url": PRIVATE_BEDROCK},
            0.0066,
        ),
        (
            "bedrock/amazon.nova-pro-v1:0",
            {"kind": "bedrock", "base_url": "https://example.invalid"},
            None,
        ),
        ("vertex/claude-haiku-4-5@20251001", {"project": "p"}, 0.006),
        ("vertex/gemini-2.5-flash", {"project": "p", "region": "us-east5"}, 0.0028),
        ("vertex/claude-haiku-4-5@20251001", {"project": "p", "region": "us-east5"}, None),
        ("vertex/claude-haiku-4-5@20251001", {"project": "p", "region": "eu"}, None),
        ("bedrock/us.amazon.nova-pro-v1:0", {"region": "us-west-2"}, 0.004),
        ("bedrock/eu.amazon.nova-pro-v1:0", {"region": "eu-west-3"}, None),
        ("bedrock/anthropic.claude-3-haiku-20240307-v1:0", {"region": "us-gov-west-1"}, None),
    ],
)
def test_list_prices(reference, settings, cost_usd):
    status = get_model_status(reference, {reference.partition("/")[0]: Provider(**settings)})
    assert status.apply_cost(Usage(1000, 1000)).cost_usd == pytest.approx(cost_usd)


@pytest.mark.parametrize(
    ("name", "settings", "code"),
    [
        ("anthropic", {"api": "responses"}, "not_applicable"),
        ("openai", {"region": "us-east-1"}, "not_applicable"),
        ("vertex", {"profile": "work"}, "not_applicable"),
        ("azure", {"sign_in": True, "api_key_env": "KEY"}, "conflicting_fields"),
        ("vertex", {"region": "example.invalid/"}, "invalid_region"),
        ("bedrock", {"region": "s3"}, "invalid_region"),
        ("bedrock", {"region": "s3-us-west-2"}, "invalid_region"),
        ("vertex", {"project": "a/b"}, "invalid_project"),
        ("openai", {"headers": {"X-Team": "a\r\nHost: b"}}, "invalid_header"),
        ("openai", {"headers": {"X-Team": "{{input}}"}}, "placeholder_not_allowed"),
    ],
)
def test_invalid_setting_is_located(name, settings, code):
    with pytest.raises(InvalidInputError) as caught:
        validate_model(Plan, {"providers": {name: settings}})

    [problem] = caught.value.problems
    assert (problem.code, problem.path) == (code, ("providers", name, next(iter(settings))))


def test_unused_settings_are_not_stored():
    assert Provider().model_dump().keys() == {"kind", "base_url", "api_key_env", "prices", "limits"}
    assert Provider(sign_in=False).model_dump()["sign_in"] is False
