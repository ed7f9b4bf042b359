from tests.support.web import AccessRule
from webhooks.services import create_webhook


def create_webhook_args(db):
    return [create_webhook(name="Chat", url="http://127.0.0.1:9/hook")[0].pk]


ROWS = [
    AccessRule("webhooks:list", "admin"),
    AccessRule("webhooks:list", "admin", "post"),
    AccessRule("webhooks:test", "admin", "post", create_webhook_args),
    AccessRule("webhooks:enable", "admin", "post", create_webhook_args),
    AccessRule("webhooks:delete", "admin", "post", create_webhook_args),
]
