from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [
        ("suites", "0004_last_model_target"),
    ]

    operations = [
        migrations.RenameModel(
            old_name="Label",
            new_name="MetadataIndex",
        ),
    ]
