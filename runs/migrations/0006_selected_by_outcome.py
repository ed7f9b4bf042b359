from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("runs", "0005_resumable_regrades_and_retry_scope"),
    ]

    operations = [
        migrations.AddField(
            model_name="run",
            name="selected_by_outcome",
            field=models.BooleanField(default=False),
        ),
    ]
