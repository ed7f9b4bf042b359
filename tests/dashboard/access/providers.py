from suites.models import RegisteredProvider, RegisteredTarget
from tests.support.web import AccessRule


def create_provider_args(mock_provider):
    return [
        RegisteredProvider.objects.create(name="local", settings={"base_url": mock_provider.url}).pk
    ]


def create_provider_name_args(mock_provider):
    create_provider_args(mock_provider)
    return ["local"]


def create_target_args(mock_provider):
    return [RegisteredTarget.objects.create(name="app", settings={"url": mock_provider.url}).pk]


FORMS = {
    "new": (),
    "edit": create_provider_args,
    "test": create_provider_name_args,
    "target_new": (),
    "target_edit": create_target_args,
    "target_test": create_target_args,
}
ROWS = [
    AccessRule("providers:list", "admin"),
    *(
        AccessRule(f"providers:{name}", "admin", method, args)
        for name, args in FORMS.items()
        for method in ("get", "post")
    ),
    AccessRule("providers:model_test", "editor", "post"),
    AccessRule("providers:delete", "admin", "post", create_provider_args),
    AccessRule("providers:target_delete", "admin", "post", create_target_args),
]
