from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("review", "0004_blind_review"),
        ("runs", "0008_standard_names"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.RenameModel(
            old_name="Hold",
            new_name="ReviewLock",
        ),
        migrations.AlterModelOptions(name="item", options={}),
        migrations.RemoveConstraint(model_name="item", name="one_item_a_question"),
        migrations.RemoveConstraint(
            model_name="recusal",
            name="one_recusal",
        ),
        migrations.RemoveConstraint(
            model_name="review",
            name="one_standing_review",
        ),
        migrations.RemoveIndex(
            model_name="item",
            name="item_order",
        ),
        migrations.RemoveIndex(
            model_name="item",
            name="item_counts",
        ),
        migrations.RemoveIndex(
            model_name="item",
            name="item_audits",
        ),
        migrations.RemoveIndex(
            model_name="item",
            name="item_twins",
        ),
        migrations.RenameField(
            model_name="batch",
            old_name="everyone",
            new_name="requires_all_reviewers",
        ),
        migrations.RenameField(
            model_name="batch",
            old_name="people",
            new_name="reviewers",
        ),
        migrations.RenameField(
            model_name="item",
            old_name="audit_share",
            new_name="audit_probability",
        ),
        migrations.RenameField(
            model_name="item",
            old_name="repeated",
            new_name="is_duplicate",
        ),
        migrations.RenameField(
            model_name="item",
            old_name="split",
            new_name="has_disagreement",
        ),
        migrations.RenameField(
            model_name="item",
            old_name="judged",
            new_name="judge_result",
        ),
        migrations.RenameField(
            model_name="item",
            old_name="rank",
            new_name="priority",
        ),
        migrations.RenameField(
            model_name="item",
            old_name="needed",
            new_name="required_rating_count",
        ),
        migrations.RenameField(
            model_name="recusal",
            old_name="person",
            new_name="user",
        ),
        migrations.AlterField(
            model_name="item",
            name="priority",
            field=models.PositiveSmallIntegerField(
                choices=[(0, "Required"), (1, "Critical Finding"), (2, "Optional")]
            ),
        ),
        migrations.AddIndex(
            model_name="item",
            index=models.Index(
                fields=["state", "priority", "-run", "position", "id", "is_duplicate"],
                name="item_order",
            ),
        ),
        migrations.AddIndex(
            model_name="item",
            index=models.Index(
                fields=["state", "run", "reason", "priority", "has_disagreement", "is_duplicate"],
                name="item_counts",
            ),
        ),
        migrations.AddIndex(
            model_name="item",
            index=models.Index(
                condition=models.Q(("audit_probability__isnull", False)),
                fields=["run", "assertion"],
                name="item_audits",
            ),
        ),
        migrations.AddIndex(
            model_name="item",
            index=models.Index(
                fields=["fingerprint", "state", "decided_at", "is_duplicate"],
                name="item_duplicates",
            ),
        ),
        migrations.AddConstraint(
            model_name="item",
            constraint=models.UniqueConstraint(
                fields=("answer_id", "assertion", "finding"), name="one_item_per_subject"
            ),
        ),
        migrations.AddConstraint(
            model_name="recusal",
            constraint=models.UniqueConstraint(fields=("user", "fingerprint"), name="one_recusal"),
        ),
        migrations.AddConstraint(
            model_name="review",
            constraint=models.UniqueConstraint(
                condition=models.Q(("withdrawn_at__isnull", True)),
                fields=("item", "reviewer", "kind"),
                name="one_active_review",
            ),
        ),
    ]
