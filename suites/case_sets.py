"""Storage of case sets: their rows, images, copy-on-write edits and the metadata index.

A label is a (key, value) pair in the index, with the positions of the cases that have it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import orjson
from django.db import connection, models, transaction
from django.db.models import Count, Exists, Min, OuterRef, QuerySet
from django.utils import timezone
from pyroaring import BitMap

from common.db import build_position_filter, insert_rows, refresh_statistics, split_batches
from engine.core.cases import normalize_key, normalize_value
from engine.core.exceptions import ConflictError
from engine.core.images import REFERENCE_PREFIX
from engine.core.limits import MAX_NAME_CHARS
from suites.files.images import ImageSpool, compute_image_digest, list_image_digests
from suites.files.spool import SpooledCase
from suites.models import CaseSet, CaseSetImage, MetadataIndex, StoredCase, StoredImage, Suite

_ANALYZE_MIN_CASES = 20_000
_IMAGE_UPLOAD_RETENTION = timedelta(days=1)
# Buffered labels are flushed at this count, so that unique values cannot exhaust memory.
_MAX_BUFFERED_LABELS = 10_000
# Prefix of the label keys that index a list value as a whole.
LIST_KEY_PREFIX = "␀␟"
LABEL_COLUMNS = ("case_set_id", "key", "normalized_key", "value", "positions")

CaseBatches = Iterable[list[SpooledCase]]
_LABEL_BATCH_SIZE = 5000
_CASE_TABLE, _LABEL_TABLE = StoredCase._meta.db_table, MetadataIndex._meta.db_table
_IMAGE_LINK_TABLE = CaseSetImage._meta.db_table


def find_case_set(digest: str) -> CaseSet | None:
    """Return the immutable case set with `digest`, or None."""
    matches = CaseSet.objects.filter(digest=digest)
    # Renew `created_at`, because cleanup deletes only old unreferenced sets.
    return matches.first() if digest and matches.update(created_at=timezone.now()) else None


def store_case_set(
    *, batches: CaseBatches, digest: str = "", images: ImageSpool | None = None
) -> CaseSet:
    """Store `batches` as a case set, or return the existing set with `digest`.

    One transaction per batch lets other runs write. The set is unreferenced until it is complete.
    `images` has the cases' images that are not stored yet.
    """
    if existing_set := find_case_set(digest):
        return existing_set
    case_set, linked_digests = CaseSet.objects.create(), set[str]()
    labels: dict[tuple[str, str], BitMap] = defaultdict(BitMap)
    columns = ("case_set_id", "position", "key", "digest", "preview", "body")
    for batch in batches:
        rows = []
        for position, case in enumerate(batch, case_set.count):
            rows.append((case_set.pk, position, case.key, case.digest, case.preview, case.body))
            if REFERENCE_PREFIX in case.body:
                digests = list_image_digests(case.body) - linked_digests
                _link_images(case_set, digests, images)
                linked_digests |= digests
            if case.metadata:
                for pair in iter_metadata_labels(case.metadata):
                    labels[pair].add(position)
        with transaction.atomic():
            insert_rows(StoredCase, columns, rows)
        case_set.count += len(rows)
        if len(labels) > _MAX_BUFFERED_LABELS:
            _write_labels(case_set, labels)
    _write_labels(case_set, labels)
    if case_set.count >= _ANALYZE_MIN_CASES:
        refresh_statistics(StoredCase)
    case_set.digest = digest
    case_set.save()
    return case_set


def _link_images(case_set: CaseSet, digests: set[str], images: ImageSpool | None) -> None:
    """Record that `case_set` has the images with `digests`, and store those that are new."""
    for digest in sorted(digests):
        with transaction.atomic():
            # The update locks the row, so that a concurrent cleanup cannot delete it.
            if not StoredImage.objects.filter(pk=digest).update(uploaded_at=None):
                if not (content := images and images.read_image(digest)):
                    message = f"The image {digest[:12]} was deleted after validation. Try again."
                    raise ConflictError(message, code="image_deleted")
                image = StoredImage(digest, len(content), None, content)
                StoredImage.objects.bulk_create([image], ignore_conflicts=True)
            link = CaseSetImage(case_set=case_set, image_id=digest)
            CaseSetImage.objects.bulk_create([link], ignore_conflicts=True)


def _unlink_images(case_set: CaseSet, old_body: str) -> None:
    """Remove the links to the images in `old_body` that no case of `case_set` still has."""
    for digest in sorted(list_image_digests(old_body)):
        if not case_set.cases.filter(body__contains=REFERENCE_PREFIX + digest).exists():
            case_set.images.filter(image=digest).delete()
            delete_unused_images([digest])


def store_uploaded_images(*, contents: Iterable[bytes], digests: list[str]) -> list[str]:
    """Store `contents` for a run that will start soon. Return the `digests` that are not stored."""
    for content in contents:
        image = StoredImage(compute_image_digest(content), len(content), timezone.now(), content)
        StoredImage.objects.bulk_create([image], ignore_conflicts=True)
    # The client does not upload these again, so a cleanup must keep them until its run starts.
    StoredImage.objects.filter(pk__in=digests).update(uploaded_at=timezone.now())
    stored = set(StoredImage.objects.filter(pk__in=digests).values_list("pk", flat=True))
    return [digest for digest in digests if digest not in stored]


def get_image_size(digest: str) -> int | None:
    return StoredImage.objects.filter(pk=digest).values_list("size", flat=True).first()


def read_image(digest: str) -> bytes | None:
    content = StoredImage.objects.filter(pk=digest).values_list("content", flat=True).first()
    return None if content is None else bytes(content)


def delete_unused_images(digests: list[str] | None = None) -> None:
    """Delete the images, of `digests` if given, that no case set has and no upload retains."""
    unused = StoredImage.objects.filter(~Exists(CaseSetImage.objects.filter(image=OuterRef("pk"))))
    unused = unused.exclude(uploaded_at__gt=timezone.now() - _IMAGE_UPLOAD_RETENTION)
    unused = unused if digests is None else unused.filter(pk__in=digests)
    while batch := list(unused.values_list("pk", flat=True)[:20]):
        with transaction.atomic():
            # Lock first, so that the DELETE sees a link that was being added.
            list(StoredImage.objects.select_for_update().filter(pk__in=batch).values_list("pk"))
            unused.filter(pk__in=batch).delete()


def iter_case_batches(case_set: CaseSet) -> Iterator[list[SpooledCase]]:
    for positions in split_batches(range(case_set.count)):
        rows = case_set.cases.filter(build_position_filter(positions)).order_by("position")
        values = rows.values_list("key", "digest", "preview", "body")
        yield [SpooledCase.from_stored(*row) for row in values]


def iter_case_keys(case_set_id: int, positions: BitMap) -> Iterator[str]:
    """Yield the IDs of the cases at `positions`, in suite order."""
    cases = StoredCase.objects.filter(case_set_id=case_set_id).order_by("position")
    for batch in split_batches(positions.to_array()):
        yield from cases.filter(build_position_filter(batch)).values_list("key", flat=True)


def iter_metadata_labels(metadata: Mapping[str, Any] | None) -> Iterator[tuple[str, str]]:
    """Yield the (key, value) labels that index `metadata`.

    A list yields one label per member, and under LIST_KEY_PREFIX its whole value and a list marker.
    """
    for key, value in (metadata or {}).items():
        if isinstance(value, list):
            yield from (
                (_to_index_key(key), _to_index_key(normalize_value(member))) for member in value
            )
            yield from (
                (_to_index_key(LIST_KEY_PREFIX + key), text)
                for text in ("", _to_index_key(normalize_value(value)))
            )
        else:
            yield _to_index_key(key), _to_index_key(normalize_value(value))


def normalize_label_key(key: str) -> str:
    """Return the `MetadataIndex.normalized_key` of a metadata key or a `MetadataIndex.key`."""
    prefix = LIST_KEY_PREFIX if key.startswith(LIST_KEY_PREFIX) else ""
    return _to_index_key(prefix + normalize_key(_to_index_key(key).removeprefix(prefix)))


def list_metadata_keys(case_set_id: int) -> QuerySet[MetadataIndex, Mapping[str, Any]]:
    """Return one row per metadata key: `normalized_key`, `spelling` and `value_count`."""
    labels = MetadataIndex.objects.filter(case_set_id=case_set_id).exclude(
        key__startswith=LIST_KEY_PREFIX
    )
    keys = labels.values("normalized_key")
    return keys.annotate(spelling=Min("key"), value_count=Count("value", distinct=True))


def find_positions_by_metadata(
    case_set_id: int, metadata: Mapping[str, Any], match_list_members: bool = True
) -> BitMap:
    """Return the positions of the cases that match every entry of the non-empty `metadata`."""
    return MetadataLookup([case_set_id]).find_positions(case_set_id, metadata, match_list_members)


class MetadataLookup:
    """Cached metadata lookups in several case sets. The first also loads `prefetch_filters`."""

    def __init__(
        self, case_set_ids: Iterable[int], prefetch_filters: Iterable[Mapping[str, Any]] = ()
    ) -> None:
        self._case_set_ids, self._prefetch_filters = set(case_set_ids), iter(prefetch_filters)
        self._loaded_labels: set[tuple[str, str]] = set()
        self._bitmaps: dict[tuple[int, str, str], BitMap] = defaultdict(BitMap)

    def find_positions(
        self, case_set_id: int, metadata: Mapping[str, Any], match_list_members: bool = True
    ) -> BitMap:
        """Return the positions of the cases that match `metadata`.

        With `match_list_members`, a value also matches a list that contains it.
        """
        self._load_bitmaps([metadata, *self._prefetch_filters])
        required_bitmaps, list_bitmaps = (
            [self._bitmaps[case_set_id, *label_key] for label_key in labels]
            for labels in _build_lookup_labels(metadata)
        )
        return BitMap.intersection(*required_bitmaps) - BitMap().union(
            *(() if match_list_members else list_bitmaps)
        )

    def _load_bitmaps(self, filters: Iterable[Mapping[str, Any]]) -> None:
        requested_labels = {
            label_key
            for metadata in filters
            for labels in _build_lookup_labels(metadata)
            for label_key in labels
        }
        if not (missing := requested_labels - self._loaded_labels):
            return
        keys, values = map(set, zip(*missing, strict=True))
        rows = MetadataIndex.objects.filter(
            case_set__in=self._case_set_ids, normalized_key__in=keys, value__in=values
        ).values_list("case_set", "normalized_key", "value", "positions")
        for pk, key, value, positions in rows:
            self._bitmaps[pk, key, value] |= BitMap.deserialize(bytes(positions))
        self._loaded_labels |= missing


def _build_lookup_labels(
    metadata: Mapping[str, Any],
) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Return the labels that a case must have, and the markers of keys whose value is a list."""
    required_labels, list_markers = [], []
    for key, value in metadata.items():
        is_list = isinstance(value, list)
        required_labels.append(
            (
                normalize_label_key(LIST_KEY_PREFIX * is_list + key),
                _to_index_key(normalize_value(value)),
            )
        )
        if not is_list:
            list_markers.append((normalize_label_key(LIST_KEY_PREFIX + key), ""))
    return required_labels, list_markers


def _to_index_key(text: str) -> str:
    """Truncate `text` to fit an index, with a hash suffix to keep it unique. Idempotent."""
    if len(text) <= MAX_NAME_CHARS:
        return text
    return f"{text[: MAX_NAME_CHARS - 33]}…{hashlib.sha256(text.encode()).hexdigest()[:32]}"


@transaction.atomic
def _write_labels(case_set: CaseSet, labels: dict[tuple[str, str], BitMap]) -> None:
    rows = [
        (case_set.pk, key, normalize_label_key(key), value, positions.serialize())
        for (key, value), positions in labels.items()
    ]
    insert_rows(MetadataIndex, LABEL_COLUMNS, rows)
    labels.clear()


def save_case_row(
    suite: Suite, old_case: StoredCase | None, new_case: SpooledCase, images: ImageSpool
) -> None:
    """Replace `old_case` with `new_case`, or append it. The caller holds the suite's lock."""
    case_set = _ensure_mutable_case_set(suite)
    fields = new_case._asdict()
    del fields["metadata"]
    if old_case:
        position = old_case.position
        old_labels = set(iter_metadata_labels(orjson.loads(old_case.body).get("metadata")))
        case_set.cases.filter(position=position).update(**fields)
    else:
        position, old_labels = case_set.count, set()
        case_set.cases.create(position=position, **fields)
        case_set.count += 1
    _link_images(case_set, list_image_digests(new_case.body), images)
    _unlink_images(case_set, old_case.body if old_case else "")
    new_labels = set(iter_metadata_labels(new_case.metadata))
    for key, value in old_labels ^ new_labels:
        lookup = {"key": key, "normalized_key": normalize_label_key(key), "value": value}
        rows = case_set.labels.filter(**lookup)
        bitmaps = (BitMap.deserialize(bytes(row.positions)) for row in rows)
        positions = BitMap.union(BitMap(), *bitmaps)
        (positions.add if (key, value) in new_labels else positions.discard)(position)
        rows.delete()
        if positions:
            case_set.labels.create(**lookup, positions=positions.serialize())
    case_set.revision += 1
    case_set.save(update_fields=["count", "revision"])


def delete_case_row(suite: Suite, position: int) -> None:
    """Delete the case at `position`. The caller holds the suite's lock.

    The set is copied, because one UPDATE cannot shift positions under the unique constraint.
    """
    source = suite.case_set
    suite.case_set = CaseSet.objects.create(count=source.count - 1)
    _copy_cases(source, suite.case_set, excluded_position=position)
    _copy_labels_excluding(source, suite.case_set, position)
    _unlink_images(suite.case_set, source.cases.get(position=position).body)
    suite.save(update_fields=["case_set"])
    delete_unused_case_set(source)


def delete_unused_case_set(case_set: CaseSet) -> None:
    """Delete `case_set` unless it is referenced or has a digest (a starting run may use it)."""
    _, counts = _filter_mutable_case_set(case_set).filter(suites=None).delete()
    if counts.get(CaseSetImage._meta.label):
        delete_unused_images()


def _filter_mutable_case_set(case_set: CaseSet) -> models.QuerySet[CaseSet]:
    return CaseSet.objects.filter(pk=case_set.pk, digest="", runs=None)


def _ensure_mutable_case_set(suite: Suite) -> CaseSet:
    """Return the suite's case set, first replacing it with a copy if it is shared or immutable."""
    source = suite.case_set
    if not _filter_mutable_case_set(source).exists() or source.suites.count() > 1:
        suite.case_set = CaseSet.objects.create(count=source.count)
        _copy_cases(source, suite.case_set, excluded_position=source.count)
        _execute_sql(
            f'INSERT INTO {_LABEL_TABLE} (case_set_id, "key", normalized_key, "value", positions) '
            'SELECT %s, "key", normalized_key, "value", positions '
            f"FROM {_LABEL_TABLE} WHERE case_set_id = %s",
            [suite.case_set.pk, source.pk],
        )
    return suite.case_set


def _copy_cases(source: CaseSet, destination: CaseSet, *, excluded_position: int) -> None:
    _execute_sql(
        f'INSERT INTO {_CASE_TABLE} (case_set_id, "position", "key", digest, preview, body) '
        'SELECT %s, "position" - CASE WHEN "position" > %s THEN 1 ELSE 0 END, '
        f'"key", digest, preview, body FROM {_CASE_TABLE} '
        'WHERE case_set_id = %s AND "position" <> %s',
        [destination.pk, excluded_position, source.pk, excluded_position],
    )
    _execute_sql(
        f"INSERT INTO {_IMAGE_LINK_TABLE} (case_set_id, image_id) "
        f"SELECT %s, image_id FROM {_IMAGE_LINK_TABLE} WHERE case_set_id = %s",
        [destination.pk, source.pk],
    )


def _execute_sql(statement: str, parameters: list[int]) -> None:
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters)


def _copy_labels_excluding(source: CaseSet, destination: CaseSet, excluded_position: int) -> None:
    rows = []
    for *label, serialized_positions in source.labels.values_list(*LABEL_COLUMNS[1:]).iterator(
        _LABEL_BATCH_SIZE
    ):
        lower_positions = BitMap.deserialize(bytes(serialized_positions))
        higher_positions = lower_positions.copy()
        lower_positions.remove_range(excluded_position, source.count)
        higher_positions.remove_range(0, excluded_position + 1)
        if positions := lower_positions | higher_positions.shift(-1):
            rows.append((destination.pk, *label, positions.serialize()))
        if len(rows) >= _LABEL_BATCH_SIZE:
            insert_rows(MetadataIndex, LABEL_COLUMNS, rows)
            rows = []
    insert_rows(MetadataIndex, LABEL_COLUMNS, rows)
