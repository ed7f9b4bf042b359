import json
from typing import Any
from urllib.parse import urlsplit

from django.db import migrations

BATCH_SIZE = 200


def _is_openai_host(name: str, provider: dict[str, Any]) -> bool:
    base_url = provider.get("base_url")
    is_openai_kind = provider.get("kind") == "openai" or (
        not provider.get("kind") and (name == "openai" or base_url)
    )
    return bool(is_openai_kind) and (not base_url or urlsplit(base_url).netloc == "api.openai.com")


def pin_chat_completions(apps: Any, schema_editor: Any) -> None:
    """Keep stored runs on Chat Completions, so that a resume or retry uses the API they began with.

    Only providers whose default is now the Responses API, and that the run names, are changed.
    """
    alias = schema_editor.connection.alias
    runs = apps.get_model("runs", "Run").objects.using(alias)
    cases = apps.get_model("suites", "StoredCase").objects.using(alias)
    # A case can name its own judge. Many runs share a case set, so each is searched once.
    is_named_by_cases: dict[tuple[int, str], bool] = {}

    def is_named(plan: dict[str, Any], case_set_id: int, name: str) -> bool:
        prefix, key = f'"{name}/', (case_set_id, name)
        if prefix in json.dumps(plan, ensure_ascii=False):
            return True
        if key not in is_named_by_cases:
            matches = cases.filter(case_set_id=case_set_id, body__contains=prefix)
            is_named_by_cases[key] = matches.exists()
        return is_named_by_cases[key]

    last_pk = 0
    rows = runs.order_by("pk").values_list("pk", "plan", "case_set_id")
    while batch := list(rows.filter(pk__gt=last_pk)[:BATCH_SIZE]):
        last_pk = batch[-1][0]
        for pk, plan, case_set_id in batch:
            providers = plan.get("providers") or {}
            candidates: dict[str, dict[str, Any]] = {"openai": {}, **providers}
            pinned = {
                name: provider | {"api": "chat"}
                for name, provider in candidates.items()
                if not provider.get("api")
                and _is_openai_host(name, provider)
                and is_named(plan, case_set_id, name)
            }
            if pinned:
                runs.filter(pk=pk).update(plan=plan | {"providers": providers | pinned})


class Migration(migrations.Migration):
    dependencies = [("runs", "0010_time_to_first_token")]

    operations = [migrations.RunPython(pin_chat_completions, migrations.RunPython.noop)]
