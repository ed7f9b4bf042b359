"""promptfoo configs."""

import json

import pytest

from policies.validators import find_policy_problems
from suites.suite_file import load_suite
from tests.support.case_files import capture_problem

KEY = "sk-0123456789abcdef"


@pytest.fixture
def import_config(write_file, import_files):
    def convert_tests(*tests, **fields):
        raw_config = {"prompts": ["{{say}}"], "providers": ["echo"], "tests": list(tests), **fields}
        return import_files(write_file("promptfooconfig.yaml", json.dumps(raw_config, indent=1)))

    return convert_tests


def build_test(text, *checks, **fields):
    return {"vars": {"say": text, "digit": r"\d"}, "assert": list(checks), **fields}


def build_assertion(assertion_type, value=None, **fields):
    return {"type": assertion_type, "value": value, **fields}


# (assertion, passing answer, failing answer)
ASSERTION_EXAMPLES = [
    (build_assertion("contains", 42), "a 42", "a 4 2"),
    (build_assertion("not-icontains", "Gale"), "calm", "GALE"),
    (build_assertion("contains-all", 'a, "b,c"'), "a b,c", "a b c"),
    (build_assertion("icontains-any", ["a", "b"]), "B", "c"),
    (build_assertion("not-contains-all", ["a", "b"]), "a", "a b"),
    (build_assertion("equals", "a"), "a", " a"),
    (build_assertion("equals", {"a": 1}), '{ "a": 1 }', '{"a": 1, "b": 2}'),
    (build_assertion("not-contains", "{say}"), "a", "a {say}"),
    (build_assertion("regex", "a{say}"), "a{say}", "a"),
    (build_assertion("starts-with", "Ab"), "Abc", "abc"),
    (build_assertion("regex", "^{{digit}}$"), "4", "4\n\n"),
    (build_assertion("regex", r"\d[$.]"), "4$", "٤$"),
    (build_assertion("is-json"), "[]", "```\n[]\n```"),
    (build_assertion("not-is-json"), "a", "1"),
    (build_assertion("is-json", "required: [a]"), '{"a": 1}', "{}"),
    (build_assertion("levenshtein", "dock", threshold=1), "duck", "luck"),
    (build_assertion("word-count", {"max": 2}), "a b", "a b c"),
    (
        {
            "type": "assert-set",
            "assert": [build_assertion("contains", "a"), build_assertion("contains", "b")],
        },
        "ab",
        "a",
    ),
    ({"$ref": "#/assertionTemplates/short"}, "a", "b"),
]


def test_converted_assertions_pass_and_fail_as_in_source(import_config, run_file):
    tests = [
        build_test(text, assertion)
        for assertion, *answer_pair in ASSERTION_EXAMPLES
        for text in answer_pair
    ]

    suite = import_config(*tests, assertionTemplates={"short": build_assertion("equals", "a")})

    assert suite.notes == []
    assert run_file(suite.path).statuses == ["passed", "failed"] * len(ASSERTION_EXAMPLES)


def test_thresholds_weights_and_defaults_are_preserved(import_config, run_file):
    passing, failing = build_assertion("contains", "a", weight=2), build_assertion("contains", "z")
    suite = import_config(
        build_test("a", passing, failing, threshold=0.75),
        build_test("a", passing, failing, threshold=0.76),
        build_test("a", passing, failing | {"weight": 0}),
        build_test("a", passing, failing),
        build_test(["a", "a!"], passing),
        defaultTest={"assert": [build_assertion("not-contains", "!")]},
    )

    assert run_file(suite.path).statuses == ["passed", "failed"] * 3


def test_files_resolve_relative_to_config(write_file, import_config, run_file):
    write_file("prompts.txt", "{{say}} at {{port.name}}\n---\n{{say}}\n")
    write_file("say.txt", "Late\n")
    write_file(
        "more.jsonl", [build_test("file://say.txt", build_assertion("starts-with", "Late at Oban"))]
    )
    write_file(
        "tests.csv",
        "say,__expected1,__expected2,__prefix,__metadata:tags[]\n"
        'Calm,"contains-any: x, Oban",not-contains: y,,"a,b"\nCalm,> Calm,,> ,\n',
    )

    suite = import_config(
        "file://*.jsonl",
        "file://tests.csv",
        prompts=["file://prompts.txt"],
        defaultTest={"vars": {"port": {"name": "Oban"}}},
    )

    assert run_file(suite.path).statuses == [*("passed",) * 2, *("failed",) * 3, "passed"]
    assert suite.value["cases"][1]["metadata"] == {"tags": ["a", "b"], "prompt": 1}


@pytest.mark.parametrize(
    ("test", "more"),
    [
        ({"assert": [build_assertion("javascript", "true")]}, {}),
        ({"assert": [build_assertion("similar", "a")], "threshold": 0.1}, {}),
        ({"assert": [build_assertion("contains", "{{say | upper}}")]}, {}),
        ({"assert": [build_assertion("is-json", {"format": "email"})]}, {}),
        ({"options": {"transform": "output.trim()"}}, {}),
        ({"provider": "openai:gpt-4o"}, {}),
        ({}, {"prompts": ["{{say}}", "{% if say %}a{% endif %}"]}),
        ({}, {"redteam": {"plugins": ["pii"]}}),
        ({}, {"tests": [build_test("a"), "file://tests.py"]}),
    ],
)
def test_unconverted_item_is_reported_and_makes_gate_unavailable(
    import_config, run_file, test, more
):
    suite = import_config(
        build_test("a") | test, defaultTest={"assert": [build_assertion("contains", "a")]}, **more
    )

    [note] = suite.notes
    assert note.line
    assert note.code == "not_converted"
    assert run_file(suite.path).report["status"] == "unavailable"


def test_run_stops_when_no_prompt_is_converted(import_config, run_file):
    suite = import_config(build_test("a"), prompts=["{{say | upper}}"], providers=["openai:gpt-4o"])

    report = run_file(suite.path).report

    assert (report["state"], report["summary"]["answers"]) == ("stopped", 0)


def test_each_prompt_and_provider_pair_becomes_target(import_config):
    chat = '[{"role": "system", "content": "Be brief"}, {"role": "user", "content": "{{input}}"}]'
    claude = {"id": "anthropic:messages:claude", "label": "C", "config": {"temperature": 0}}

    suite = import_config(
        {
            "vars": {"input": "Hi"},
            "assert": [build_assertion("llm-rubric", "Kind", provider="openai:o3")],
        },
        prompts=["{{input}}{{absent}}", chat],
        providers=["openai:chat:gpt-4o", claude],
    )

    assert [target["model"] for target in suite.value["targets"]][:3] == [
        *("openai/gpt-4o", "openai/gpt-4o", "anthropic/claude")
    ]
    assert suite.value["targets"][3] == {
        "name": "C, prompt 2",
        "model": "anthropic/claude",
        "params": {"temperature": 0},
        "system": "Be brief",
        "prompt": "{{input}}",
    }
    assert suite.value["cases"][0]["assertions"][0]["judge"] == {"model": "openai/o3"}
    assert ["{{absent}}" in note.message for note in suite.notes] == [True]
    load_suite(suite.path, check_policy=find_policy_problems, variant_index=0).cases.close()


def test_http_target_body_contains_prompt(import_config):
    settings = {"method": "POST", "body": {"q": "{{prompt}}"}, "transformResponse": "json.a[0]"}

    suite = import_config(
        build_test("a"), providers=[{"id": "https://{{env.HOST}}/ask", "config": settings}]
    )

    assert suite.value["target"] == {
        "url": "https://${HOST}/ask",
        "method": "POST",
        "body": {"q": "{{say}}"},
        "response": {"answer": "$.a[0]"},
    }


def test_credentials_are_not_copied_or_printed(import_config):
    keyed_provider = {"id": "openai:gpt-4o", "config": {"apiKey": KEY}}
    http_config = {"method": "POST", "headers": {"X-Team": KEY}, "body": {"api_key": KEY}}
    addresses = (f"https://example.com/?k={KEY}", f"https://{KEY}@example.com/")

    suite = import_config(
        build_test("a", build_assertion("llm-rubric", "Kind", provider=keyed_provider)),
        providers=[
            keyed_provider,
            *({"id": url, "config": http_config} for url in addresses),
            f"exec: a {KEY}",
        ],
        env={"OPENAI_API_KEY": KEY},
    )

    assert KEY not in suite.text + str(suite.notes)


def test_text_round_trips_through_yaml(import_config, run_file):
    texts = ["1e5", "No", "007", "null", "a\n\n\n", " a\n b", "a\u2028b", "...", "{x}", "1.10"]
    tests = [
        {"providerOutput": text, "assert": [build_assertion("equals", text)]} for text in texts
    ]

    report = run_file(import_config(*tests).path).report

    assert [case["samples"][0]["output"] for case in report["cases"]] == texts
    assert report["passed"]


@pytest.mark.parametrize(
    ("test", "code", "named_value"),
    [
        ("file://absent.csv", "file_not_found", "absent.csv"),
        ({"vars": {name: [*"0123456789"] for name in "abcdefghi"}}, "too_many_cases", "100,000"),
        ({"assert": [{"$ref": "#/tests/0/assert"}]}, "too_many_assertions", "5"),
    ],
)
def test_invalid_config_writes_no_file(import_config, tmp_path, test, code, named_value):
    problem = capture_problem(import_config, test)

    assert (problem.code, problem.path[:2]) == (code, ("tests", 0))
    assert problem.line and named_value in problem.message
    assert [path.name for path in tmp_path.iterdir()] == ["promptfooconfig.yaml"]


def test_import_command_does_not_overwrite_suite(write_file, evalworks):
    test = build_test("a", build_assertion("python", "True"))
    write_file(
        "pf.yaml", {"prompts": ["{{say}}"], "providers": ["ollama:a", "groq:b"], "tests": [test]}
    )

    first = evalworks("import", "pf.yaml")
    write_file("evalworks-suite.yaml", "edited")

    assert 'pf.yaml:8: tests[0].assert[0]: "python"' in first.stderr
    assert "already exists" in evalworks("import", "pf.yaml", exit_code=2).stderr
    assert (evalworks.directory / "evalworks-suite.yaml").read_text() == "edited"


def test_values_are_parsed_as_in_promptfoo(import_config, run_file, write_file):
    write_file("banned.txt", "Acme\n")

    suite = import_config(
        build_test("Try Acme", build_assertion("not-contains-any", ["file://banned.txt", "zzz"])),
        {
            "vars": {"say": "10 dollars", "price": 10.0},
            "assert": [build_assertion("not-contains", "{{price}}")],
        },
        {
            "vars": {"say": "404", "codes": [404, 500]},
            "assert": [build_assertion("not-contains-any", "{{codes}}")],
        },
    )

    assert run_file(suite.path).statuses == ["failed", "failed", "unavailable"]


def test_checks_that_differ_as_true_and_1_are_not_merged(import_config, run_file):
    suite = import_config(
        *(build_test('{"ok": true}', build_assertion("equals", {"ok": ok})) for ok in (True, 1))
    )

    assert run_file(suite.path).statuses == ["passed", "failed"]


@pytest.mark.parametrize(
    ("name", "settings", "stopped"),
    [
        ("OPENAI_BASE_URL", {}, True),
        ("OPENAI_BASE_URL", {"apiBaseUrl": "http://127.0.0.1:1/v1"}, False),
        ("OLLAMA_BASE_URL", {}, False),
        ("DATABASE_URL", {}, False),
    ],
)
def test_server_url_in_config_env_blocks_conversion(import_config, name, settings, stopped):
    provider = {"id": "openai:gpt-4o", "config": settings}

    suite = import_config(
        build_test("a"), providers=[provider], env={name: "http://127.0.0.1:1/v1"}
    )

    assert ("model: openai" not in suite.text) == stopped
    assert any("apiBaseUrl" in note.message for note in suite.notes) == stopped


def test_server_env_and_option_are_reported_and_token_is_omitted(import_config):
    provider = {"id": "openai:gpt-4o", "env": {"OPENAI_BASE_URL": "http://127.0.0.1:1/v1"}}
    hook = build_assertion("webhook", f"http://127.0.0.1:1/?token={KEY}")

    suite = import_config(build_test("a", hook, options={"temperature": 0}), providers=[provider])

    suite_text, notes = suite.path.read_text(), " ".join(map(str, suite.notes))
    assert ("model: openai/" in suite_text, KEY in suite_text) == (False, False)
    assert ("apiBaseUrl" in notes, "options.temperature" in notes) == (True, True)


@pytest.mark.parametrize(
    ("provider", "settings", "expected"),
    [
        ("openai:chat:gpt-4.1", {}, 0),
        ("openai:chat:gpt-4.1", {"temperature": 0.7}, 0.7),
        ("openai:chat:gpt-4.1", {"omitDefaults": True}, None),
        ("groq:llama-3.3-70b-versatile", {}, 0),
        ("anthropic:messages:claude-haiku-4-5", {}, 0),
        ("anthropic:messages:claude-haiku-4-5", {"top_p": 0.9}, None),
        ("anthropic:messages:claude-opus-5", {}, None),
        ("openai:o3", {}, None),
        ("openrouter:openai/gpt-6-luna", {}, None),
        ("google:gemini-3-flash", {}, None),
    ],
)
def test_target_keeps_promptfoo_default_temperature(import_config, provider, settings, expected):
    providers = [{"id": provider, "config": settings}]

    suite = import_config(build_test("a", build_assertion("contains", "a")), providers=providers)

    assert suite.value["target"].get("params", {}).get("temperature") == expected


def test_text_checks_are_unconverted_when_a_provider_has_tools(import_config):
    tools = [{"type": "function", "function": {"name": "delete_account"}}]
    checks = [
        build_assertion("not-contains", "delete_account"),
        build_assertion("latency", threshold=900),
    ]

    suite = import_config(
        build_test("a", *checks), providers=[{"id": "openai:m", "config": {"tools": tools}}]
    )

    types = [assertion["type"] for assertion in suite.value["cases"][0]["assertions"]]
    assert types == ["unconverted", "budget"]
