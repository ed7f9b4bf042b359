from tests.support.web import AccessRule

ROWS = [
    AccessRule("evaluators", "viewer"),
    AccessRule("evaluators", "editor", "post", data={"example": "text"}),
    AccessRule("evaluator_fields", "editor"),
    AccessRule("evaluator_defaults", "admin", "post", data={"judge": "openai/small"}),
]
