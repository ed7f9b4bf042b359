from django.apps import AppConfig


class ReviewConfig(AppConfig):
    name = "review"

    def ready(self) -> None:
        # Not `lazy`: Django reads every global of this module before the models can be imported.
        from review import receivers
        from runs import signals

        signals.run_completing.connect(receivers.on_run_completing)
        signals.run_completed.connect(receivers.on_run_completed)
        signals.run_deleting.connect(receivers.on_run_deleting)
        signals.calibration_requested.connect(receivers.on_calibration_requested)
