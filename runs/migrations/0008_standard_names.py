from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("runs", "0007_mask_target_credentials"),
    ]

    operations = [
        migrations.RenameModel(old_name="RunTally", new_name="RunAggregateRecord"),
        migrations.RenameField(
            model_name="runaggregaterecord", old_name="tally", new_name="aggregate"
        ),
        migrations.RenameModel(
            old_name="ProviderPace",
            new_name="ProviderRateLimit",
        ),
        migrations.RenameModel(
            old_name="Caller",
            new_name="RemoteClient",
        ),
        migrations.RenameModel(
            old_name="SentResults",
            new_name="RemoteResults",
        ),
        migrations.RenameField(
            model_name="chunk",
            old_name="tally",
            new_name="aggregate",
        ),
        migrations.RenameField(
            model_name="chunk",
            old_name="holder",
            new_name="owner_id",
        ),
        migrations.RenameField(
            model_name="providerticket",
            old_name="holder",
            new_name="owner_id",
        ),
        migrations.RenameField(
            model_name="run",
            old_name="spent",
            new_name="cost_picousd",
        ),
        migrations.RenameField(
            model_name="run",
            old_name="adjusted",
            new_name="has_overrides",
        ),
        migrations.RenameField(
            model_name="run",
            old_name="left_out",
            new_name="omitted_case_count",
        ),
        migrations.RenameField(
            model_name="run",
            old_name="holder",
            new_name="owner_id",
        ),
        migrations.RenameField(
            model_name="run",
            old_name="retried",
            new_name="retried_bitmap",
        ),
        migrations.AlterField(
            model_name="chunk",
            name="state",
            field=models.CharField(
                choices=[
                    ("asking", "Awaiting Answers"),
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
