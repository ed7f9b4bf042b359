from django.db import migrations, models


# Its own transaction: PostgreSQL cannot index a table with pending trigger events.
class Migration(migrations.Migration):
    dependencies = [("suites", "0002_label_normalized_key")]

    operations = [
        migrations.RemoveIndex(model_name="label", name="label_lookup"),
        migrations.AddIndex(
            model_name="label",
            index=models.Index(fields=["case_set", "normalized_key", "value"], name="label_lookup"),
        ),
    ]
