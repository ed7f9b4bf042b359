from django.db import migrations, models

import common.fields


class Migration(migrations.Migration):
    dependencies = [("runs", "0004_run_overrides")]

    operations = [
        migrations.AddField(
            model_name="run",
            name="source_revision",
            field=models.PositiveIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="retry_scope",
            field=models.BinaryField(null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="state_before_retry",
            field=common.fields.JsonText(blank=True, null=True),
        ),
        migrations.AlterField(
            model_name="chunk",
            name="state",
            field=models.CharField(
                choices=[
                    ("asking", "Asking"),
                    ("waiting", "Waiting"),
                    ("leased", "Leased"),
                    ("deferred", "Deferred"),
                    ("done", "Done"),
                ],
                default="waiting",
                max_length=8,
            ),
        ),
    ]
