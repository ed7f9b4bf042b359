import json

import pytest
from aiohttp import web
from django.urls import reverse

from accounts.secrets import decrypt_secret
from runs.preflight.drafts import open_draft
from runs.preflight.overrides import RunOverrides
from suites.models import RegisteredProvider, RegisteredTarget
from tests.support.servers import build_completion
from tests.support.suites import build_suite_url, create_stored_suite, parse_form_data, submit_form
from tests.support.web import extract_text, get_conflict_code, get_error_codes, get_flashed_codes

KEY = "sk-dummy-0123456789-abcdefghijklmnopqrstuvwxyz"
ADDRESS = "http://example.invalid/v1"


def get_provider_url(name, *args):
    return reverse(f"providers:{name}", args=args)


def add_provider(client, **form_data):
    page = submit_form(
        client, get_provider_url("new"), {"name": "local", "base_url": ADDRESS} | form_data
    )
    return RegisteredProvider.objects.first(), page


@pytest.fixture
def server(http_server):
    """Start a server that records calls and rejects any key but KEY, echoing it in the body."""
    calls = []

    async def handle_request(request):
        authorization = request.headers.get("Authorization", "")
        calls.append((authorization, await request.json()))
        if authorization != f"Bearer {KEY}":
            return web.json_response({"error": {"message": f"PRIVATE {authorization}"}}, status=401)
        return (
            web.json_response({"output": "OK"}) if "ask" in request.path else build_completion("OK")
        )

    return http_server(handle_request), calls


def test_list_shows_which_key_variables_are_set_without_values(as_admin, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", KEY)

    page = as_admin.get(get_provider_url("list"))

    assert "Set GROQ_API_KEY" in extract_text(page) and "Not set OPENAI_API_KEY" in extract_text(
        page
    )
    assert KEY not in page.text


def test_a_key_is_stored_encrypted_and_never_shown_again(as_admin):
    _, rejected_page = add_provider(as_admin, key=KEY, base_url="nonsense")
    provider, saved_page = add_provider(as_admin, key=f" {KEY} ")

    assert decrypt_secret(provider.encrypted_key) == KEY and KEY not in json.dumps(
        provider.settings
    )
    assert "Enter the key again" in rejected_page.text
    for page in (rejected_page, saved_page, as_admin.get(get_provider_url("edit", provider.pk))):
        assert KEY not in page.text and provider.encrypted_key not in page.text


@pytest.mark.parametrize(
    ("form_data", "key"),
    [
        ({"limits-concurrency": "2"}, KEY),
        ({"base_url": f"{ADDRESS}/other"}, None),
        ({"kind": "anthropic"}, None),
        ({"base_url": f"{ADDRESS}/other", "key": "new"}, "new"),
        ({"forget": "on"}, None),
    ],
)
def test_key_is_removed_when_address_changes(as_admin, form_data, key):
    provider, _ = add_provider(as_admin, key=KEY)

    page = submit_form(as_admin, get_provider_url("edit", provider.pk), form_data)

    provider.refresh_from_db()
    assert (decrypt_secret(provider.encrypted_key) if provider.encrypted_key else None) == key
    assert ("key was removed" in page.text) == (key is None and "forget" not in form_data)


@pytest.mark.parametrize("named", [{}, {"large": {"input": 3, "output": 15}}])
def test_prices_and_limits_persist_after_unchanged_save(as_admin, named):
    form_data = {"prices-input": "0", "prices-output": "0.6", "limits-requests_per_minute": "500"}
    provider, _ = add_provider(as_admin, **form_data, by_model=json.dumps(named))

    submit_form(as_admin, get_provider_url("edit", provider.pk))

    provider.refresh_from_db()
    default_prices = {"input": 0, "output": 0.6}
    assert provider.settings["prices"] == (
        named | {"*": default_prices} if named else default_prices
    )
    assert provider.settings["limits"] == {"requests_per_minute": 500}


@pytest.mark.parametrize(
    ("form_data", "field"),
    [
        ({"name": "a/b"}, "name"),
        ({"base_url": ""}, "base_url"),
        ({"base_url": "https://me:word@example.invalid"}, "base_url"),
        ({"api_key_env": KEY}, "api_key_env"),
        ({"api_key_env": "MY_KEY", "key": KEY}, "api_key_env"),
        ({"prices-input": "1"}, "prices-output"),
        ({"by_model": '{"large": {"input": 1}}'}, "by_model"),
    ],
)
def test_invalid_provider_gives_field_error(as_admin, form_data, field):
    provider, page = add_provider(as_admin, **form_data)

    assert provider is None and field in page.context["form"].errors


def test_concurrent_edit_and_duplicate_name_are_rejected(as_admin):
    provider, _ = add_provider(as_admin)
    form = parse_form_data(as_admin.get(get_provider_url("edit", provider.pk)))

    as_admin.post(get_provider_url("edit", provider.pk), form | {"key": KEY})
    conflict_page = as_admin.post(get_provider_url("edit", provider.pk), form | {"kind": "groq"})

    assert get_conflict_code(conflict_page) == "stale_etag"
    assert get_error_codes(add_provider(as_admin)[1]) == {"name": "duplicate_name"}
    assert RegisteredProvider.objects.get().encrypted_key
    as_admin.post(get_provider_url("delete", provider.pk))
    assert not RegisteredProvider.objects.exists()


def test_the_connection_test_makes_one_small_call(transactional_db, as_admin, server):
    address, calls = server
    add_provider(as_admin, base_url=address, key=KEY)

    page = submit_form(as_admin, get_provider_url("test", "local"), model="small")

    [(_, body)] = calls
    assert "Connected" in page.text and (body["model"], body["max_tokens"]) == ("small", 16)


def test_connection_test_accepts_reasoning_only_reply(transactional_db, as_admin, http_server):
    async def handle_request(request):
        return build_completion(None, "length")

    add_provider(as_admin, base_url=http_server(handle_request), key=KEY)

    page = submit_form(as_admin, get_provider_url("test", "local"), model="small").text
    assert ("Connected" in page, "It answered in" in page) == (True, False)


def test_failed_connection_test_omits_server_message(transactional_db, as_admin, server):
    address, calls = server
    add_provider(as_admin, base_url=address, key="sk-wrong-key")

    page = submit_form(as_admin, get_provider_url("test", "local"), model="small")

    assert len(calls) == 1 and "No answer" in page.text and "401" in page.text
    assert "PRIVATE" not in page.text and "sk-wrong-key" not in page.text


def test_builtin_provider_test_uses_environment_variables(as_admin, server, monkeypatch):
    address, calls = server
    monkeypatch.setenv("OPENAI_BASE_URL", address)

    assert (
        "OPENAI_API_KEY"
        in submit_form(as_admin, get_provider_url("test", "openai"), model="m").text
    )
    assert not calls
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert "Connected" in submit_form(as_admin, get_provider_url("test", "openai"), model="m").text


def test_a_target_is_added_tested_chosen_changed_and_deleted(
    as_admin, as_editor, server, monkeypatch
):
    address, calls = server
    monkeypatch.setenv("APP_TOKEN", KEY)
    form_data = {"name": "app", "url": f"{address}/ask"}
    submit_form(
        as_admin, get_provider_url("target_new"), form_data, headers=f"Authorization: Bearer {KEY}"
    )
    assert not RegisteredTarget.objects.exists()
    submit_form(
        as_admin,
        get_provider_url("target_new"),
        form_data,
        headers="Authorization: Bearer ${APP_TOKEN}",
    )
    target, suite = RegisteredTarget.objects.get(), create_stored_suite("a")

    test_page = submit_form(
        as_admin, get_provider_url("target_test", target.pk), question="${APP_TOKEN}"
    )
    assert "Connected" in test_page.text and KEY not in test_page.text
    assert [body["input"] for _, body in calls] == ["${APP_TOKEN}"]

    submit_form(as_editor, build_suite_url("settings", suite), kind="registered:app")
    submit_form(as_admin, get_provider_url("target_edit", target.pk), url=f"{address}/ask/v2")
    suite.refresh_from_db()
    with open_draft(suite, transform=RunOverrides().build_plan_transform(suite)) as draft:
        assert draft.plan.target.url == f"{address}/ask/v2"

    rejected = as_admin.post(get_provider_url("target_delete", target.pk), follow=True)
    assert get_flashed_codes(rejected) == ["target_in_use"]
    submit_form(as_editor, build_suite_url("settings", suite), kind="recorded")
    as_admin.post(get_provider_url("target_delete", target.pk))
    assert not RegisteredTarget.objects.exists()


def test_file_target_is_shown_and_preserved(as_editor):
    suite = create_stored_suite("a", target={"url": ADDRESS, "headers": {"X-Team": "${TEAM}"}})
    before = suite.plan["target"]

    page = submit_form(
        as_editor, build_suite_url("settings", suite), description="Edited", **{"target-url": "x"}
    )

    suite.refresh_from_db()
    assert (suite.description, suite.plan["target"]) == ("Edited", before)
    assert "example.invalid" in page.text


@pytest.mark.parametrize(
    ("next_url", "expected_url"),
    [("/suites/new?name=A", "/suites/new?name=A"), ("//example.invalid", None)],
)
def test_save_redirects_only_to_local_next_url(as_admin, next_url, expected_url):
    address = reverse("providers:new", query={"next": next_url})

    response = as_admin.post(address, {"name": "local", "base_url": ADDRESS})

    assert response.url == (expected_url or get_provider_url("list"))


async def handle_custom_reply(request):
    return web.json_response({"reply": "<b>Hello</b> there"})


def test_unsaved_target_is_tested_and_its_mapping_adopted(as_admin, http_server):
    form_url, url = get_provider_url("target_new"), http_server(handle_custom_reply)

    tested = submit_form(as_admin, form_url, url=url, test="1")
    proposal = tested.context["signed_proposal"]
    adopted = submit_form(as_admin, form_url, name="app", url=url, retries="2", adopt=proposal)

    assert "<b>" not in tested.text and not RegisteredTarget.objects.exists()
    as_admin.post(form_url, parse_form_data(adopted))
    target = RegisteredTarget.objects.get(name="app")
    assert target.settings == {"url": url, "retries": 2, "response": {"answer": "reply"}}


def test_stored_target_adopts_a_mapping_from_its_test_page(as_admin, http_server):
    target = RegisteredTarget.objects.create(
        name="app", settings={"url": http_server(handle_custom_reply)}
    )
    edit_url = get_provider_url("target_edit", target.pk)

    tested = submit_form(as_admin, get_provider_url("target_test", target.pk))
    adopted = as_admin.post(edit_url, {"adopt": tested.context["signed_proposal"]})
    as_admin.post(edit_url, parse_form_data(adopted))

    target.refresh_from_db()
    assert target.settings["response"] == {"answer": "reply"}
    assert as_admin.post(edit_url, {"adopt": "{}"}).status_code == 400


def test_unsaved_provider_is_tested_with_its_own_key_only(transactional_db, as_admin, server):
    address, calls = server
    form_data = {"name": "local", "base_url": address, "model": "small", "test": "1"}

    page = submit_form(as_admin, get_provider_url("new"), form_data, key=KEY)

    assert page.context["result"].error is None and not RegisteredProvider.objects.exists()
    provider, _ = add_provider(as_admin, key=KEY)
    page = submit_form(as_admin, get_provider_url("edit", provider.pk), form_data)
    assert page.context["result"].error.code == "key_rejected"
    assert [authorization for authorization, _ in calls] == [f"Bearer {KEY}", ""]
    assert RegisteredProvider.objects.get().settings == provider.settings


def test_editor_tests_the_model_of_a_suite_form(transactional_db, as_admin, as_editor, server):
    add_provider(as_admin, base_url=server[0], key=KEY)
    url = get_provider_url("model_test") + "?section=judge"

    page = as_editor.post(url, {"judge-provider": "local", "judge-model": "small"})
    rejected = as_editor.post(url, {"judge-provider": "other", "judge-model": "small"})

    assert page.context["result"].error is None and rejected.context["result"] is None
    assert [body["model"] for _, body in server[1]] == ["small"]
    assert "no default judge" in as_editor.post(url).text
