from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("review", "0002_repeated_items"),
        ("runs", "0002_left_out"),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="item",
            name="item_twins",
        ),
        migrations.AddIndex(
            model_name="item",
            index=models.Index(
                condition=models.Q(("state", "open")), fields=["run", "id"], name="item_paging"
            ),
        ),
        migrations.AddIndex(
            model_name="item",
            index=models.Index(
                condition=models.Q(("audit_share__isnull", False)),
                fields=["run", "assertion"],
                name="item_audits",
            ),
        ),
        migrations.AddIndex(
            model_name="item",
            index=models.Index(
                fields=["fingerprint", "state", "decided_at", "repeated"], name="item_twins"
            ),
        ),
    ]
