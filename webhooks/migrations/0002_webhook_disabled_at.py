from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("webhooks", "0001_initial")]

    operations = [migrations.AddField("webhook", "disabled_at", models.DateTimeField(null=True))]
