from typing import Any

from django.db import migrations

from engine.core.credentials import mask_url


def mask_target_labels(apps: Any, schema_editor: Any) -> None:
    """`target` is only a label, which every page and export shows. The plan keeps the URL."""
    runs = apps.get_model("runs", "Run").objects.using(schema_editor.connection.alias)
    labels = runs.filter(target__contains="://").order_by().values_list("target", flat=True)
    for label in list(labels.distinct()):
        if (masked := mask_url(label)) != label:
            runs.filter(target=label).update(target=masked)


class Migration(migrations.Migration):
    dependencies = [("runs", "0006_selected_by_outcome")]

    operations = [migrations.RunPython(mask_target_labels, migrations.RunPython.noop)]
