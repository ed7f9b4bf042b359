from django.db import migrations

import common.fields


class Migration(migrations.Migration):
    dependencies = [("runs", "0003_indexes_for_long_histories")]

    operations = [
        migrations.AddField(
            model_name="run",
            name="overrides",
            field=common.fields.JsonText(blank=True, default=dict),
        ),
    ]
