from suites.etags import compute_etag
from suites.services.suites import create_prompt
from tests.support.suites import MODEL_TARGET, create_stored_suite
from tests.support.web import AccessRule

CHECK = {"type": "contains", "value": "yes"}


def create_test_suite():
    return create_stored_suite("a", target=MODEL_TARGET, assertions=[CHECK])


def create_suite_args():
    return [create_test_suite().pk]


def create_assertion_args():
    return [create_test_suite().pk, compute_etag(CHECK)]


def create_prompt_args():
    version, _ = create_prompt(
        suite=create_test_suite(), raw_prompt={"prompt": "{{input}}?"}, activate=False
    )
    return [version.suite_id, version.number]


def build_form_rows(name, read_role, args=create_suite_args):
    return [
        AccessRule(f"suites:{name}", read_role, args=args),
        AccessRule(f"suites:{name}", "editor", "post", args),
    ]


ROWS = [
    *build_form_rows("new", "editor", ()),
    *build_form_rows("settings", "viewer"),
    *build_form_rows("case_new", "editor"),
    *build_form_rows("case", "viewer"),
    *build_form_rows("upload", "editor"),
    *build_form_rows("assertion_new", "editor"),
    *build_form_rows("assertion", "viewer", create_assertion_args),
    *build_form_rows("prompt_new", "editor"),
    *(
        AccessRule(f"suites:{name}", "viewer", args=create_suite_args)
        for name in ("cases", "assertions", "prompts", "readiness", "download")
    ),
    *(
        AccessRule(f"suites:{name}", "editor", "post", create_suite_args)
        for name in ("archive", "restore", "follow", "case_delete")
    ),
    AccessRule("suites:assertion_delete", "editor", "post", create_assertion_args),
    AccessRule("suites:prompt_use", "editor", "post", create_prompt_args),
]
