"""Long run histories, built by copying a run's row and aggregate."""

from runs.models import Run, RunAggregateRecord, new_key
from suites.models import CaseSet, Suite


def copy_run(run, **changes):
    copy = Run.objects.get(pk=run.pk)
    copy.pk, copy.key = None, new_key()
    for name, value in changes.items():
        setattr(copy, name, value)
    copy.save()
    RunAggregateRecord.objects.create(
        run=copy, aggregate=RunAggregateRecord.objects.get(run=run).aggregate
    )
    return copy


def create_empty_suite(name="empty", **fields):
    return Suite.objects.create(name=name, case_set=CaseSet.objects.create(), **fields)
