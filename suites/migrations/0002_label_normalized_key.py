from django.db import migrations, models
from django.db.migrations.state import StateApps

from suites.case_sets import normalize_label_key


def fill_normalized_keys(apps: StateApps, schema_editor: object) -> None:
    labels = apps.get_model("suites", "Label").objects
    for case_set_id, key in list(labels.values_list("case_set_id", "key").distinct()):
        rows = labels.filter(case_set_id=case_set_id, key=key)
        rows.update(normalized_key=normalize_label_key(key))


class Migration(migrations.Migration):
    dependencies = [("suites", "0001_initial")]

    operations = [
        migrations.AddField(
            model_name="label",
            name="normalized_key",
            field=models.CharField(default="", max_length=200),
            preserve_default=False,
        ),
        migrations.RunPython(fill_normalized_keys, migrations.RunPython.noop),
    ]
