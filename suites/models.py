"""Suites with their cases and prompt versions, and the registered providers and targets."""

import uuid

from django.conf import settings
from django.db import models

from common.fields import JsonText
from engine.core.limits import MAX_NAME_CHARS


class CaseSet(models.Model):
    """An ordered set of cases. Immutable once it has a digest or a run references it."""

    count = models.PositiveIntegerField(default=0)
    # Content hash, so that rerunning an unchanged file stores nothing. Blank if unknown.
    digest = models.CharField(max_length=64, blank=True, db_index=True)
    # Incremented by each edit of a mutable set.
    revision = models.PositiveIntegerField(default=0)
    created_at = models.DateTimeField(auto_now_add=True)


class StoredCase(models.Model):
    case_set = models.ForeignKey(CaseSet, models.CASCADE, related_name="cases", db_index=False)
    # Zero-based and contiguous.
    position = models.PositiveIntegerField()
    key = models.CharField(max_length=MAX_NAME_CHARS)
    digest = models.CharField(max_length=16)
    preview = models.CharField(max_length=200)
    # An engine Case, as JSON.
    body = models.TextField()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["case_set", "position"], name="one_case_a_position"),
            models.UniqueConstraint(fields=["case_set", "key"], name="one_case_an_id"),
        ]


class StoredImage(models.Model):
    """An image that cases refer to by its SHA-256 digest."""

    digest = models.CharField(max_length=64, primary_key=True)
    size = models.PositiveIntegerField()
    # When a remote client last uploaded or looked it up. Cleared when a case set gets it.
    uploaded_at = models.DateTimeField(null=True, blank=True)
    # The last column, so that SQLite reads the others without it.
    content = models.BinaryField()


class CaseSetImage(models.Model):
    """Records that a case of the set has the image. An image with no such row is deleted."""

    case_set = models.ForeignKey(CaseSet, models.CASCADE, related_name="images", db_index=False)
    image = models.ForeignKey(StoredImage, models.DO_NOTHING, related_name="uses")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["case_set", "image"], name="unique_case_set_image")
        ]


class MetadataIndex(models.Model):
    """Index of the cases that have one metadata value. A value may span several rows."""

    case_set = models.ForeignKey(CaseSet, models.CASCADE, related_name="labels", db_index=False)
    # The key as spelled in the cases. Lookups use `normalized_key`, shared by all spellings.
    key = models.CharField(max_length=MAX_NAME_CHARS)
    normalized_key = models.CharField(max_length=MAX_NAME_CHARS)
    value = models.CharField(max_length=MAX_NAME_CHARS)
    # A serialized roaring bitmap.
    positions = models.BinaryField()

    class Meta:
        indexes = [
            models.Index(fields=["case_set", "normalized_key", "value"], name="label_lookup")
        ]


class Suite(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    name = models.CharField(max_length=MAX_NAME_CHARS, unique=True)
    description = models.TextField(blank=True)
    # An engine Plan.
    plan = JsonText(default=dict)
    case_set = models.ForeignKey(CaseSet, models.PROTECT, related_name="suites")
    # `plan` contains a copy of this target's settings, updated when an admin edits it.
    registered_target = models.ForeignKey(
        "RegisteredTarget", models.PROTECT, null=True, blank=True, related_name="suites"
    )
    # The ModelTarget that another target type replaced. Selecting a model again restores it.
    last_model_target = JsonText(null=True, blank=True)
    # While null, each run of the suite's file overwrites the suite's content.
    edited_at = models.DateTimeField(null=True, blank=True)
    archived_at = models.DateTimeField(null=True, blank=True)
    created_at = models.DateTimeField(auto_now_add=True)


class Version(models.Model):
    """Base class of a suite's numbered versions. Database triggers make the rows immutable."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4, editable=False)
    number = models.PositiveIntegerField()
    author = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+"
    )
    note = models.TextField(blank=True)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        abstract = True
        ordering = ["-number"]
        constraints = [
            models.UniqueConstraint(fields=["suite", "number"], name="one_%(class)s_a_number")
        ]


class PromptVersion(Version):
    suite = models.ForeignKey(Suite, models.PROTECT, related_name="prompts")
    prompt = models.TextField()
    system = models.TextField(blank=True)


class RegisteredProvider(models.Model):
    """A model server that an admin made available to every suite."""

    name = models.CharField(max_length=MAX_NAME_CHARS, unique=True)
    # An engine Provider.
    settings = JsonText()
    encrypted_key = models.TextField(blank=True)

    class Meta:
        ordering = ["name"]


class RegisteredTarget(models.Model):
    """An HTTP target that an admin made available to every suite."""

    name = models.CharField(max_length=MAX_NAME_CHARS, unique=True)
    # An engine HttpTarget.
    settings = JsonText()

    class Meta:
        ordering = ["name"]
