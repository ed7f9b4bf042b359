from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("runs", "0009_reason_codes")]

    operations = [
        migrations.AddField("answerrecord", "ttft_ms", models.FloatField(null=True)),
        migrations.AddField("outcome", "ttft_ms", models.FloatField(null=True)),
    ]
