from django.apps import AppConfig


class WebhooksConfig(AppConfig):
    name = "webhooks"

    def ready(self) -> None:
        # Not `lazy`: Django reads every global of this module before the models can be imported.
        from runs.signals import gate_changed
        from webhooks.services import on_gate_changed

        gate_changed.connect(on_gate_changed)
