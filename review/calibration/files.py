"""Computes judge agreement from a file of ratings, without a run."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from engine.core.exceptions import ApplicationError, InvalidInputError
from engine.core.spec import Spec, validate_model
from engine.statistics import Agreement, compute_agreement
from suites.files.documents import RECORD_SUFFIXES
from suites.files.loader import ProblemLog
from suites.files.records import read_raw_records
from suites.files.source import InputFile

Rating = Annotated[float, Field(ge=1, le=5)]


def _normalize_ratings(value: Any) -> Any:
    """Return `value` as a list, without the nulls that mark missing ratings."""
    return (
        [rating for rating in value if rating is not None] if isinstance(value, list) else [value]
    )


class _RatingRow(Spec):
    model_config = ConfigDict(extra="ignore")

    human: Annotated[list[Rating], BeforeValidator(_normalize_ratings), Field(min_length=1)]
    judge: Rating


def compute_file_agreement(path: Path) -> Agreement:
    """Compute agreement from JSONL, JSON or YAML rows of `{human: [ratings], judge}`.

    Raise InvalidInputError if the file is invalid.
    """
    source = InputFile.from_path(path)
    if source.suffix not in RECORD_SUFFIXES:
        raise source.build_error(
            'Must be JSONL, JSON or YAML with rows such as {"human": [4, 5], "judge": 4}.',
            code="unsupported_format",
        )
    rows, log = [], ProblemLog()
    for row in read_raw_records(source):
        raw_row = row.value
        if isinstance(raw_row, dict):
            raw_row = {key.strip().lower(): value for key, value in raw_row.items()}
        try:
            if row.problems:
                raise InvalidInputError(row.problems)
            rows.append(validate_model(_RatingRow, raw_row))
        except ApplicationError as error:
            for problem in error.problems:
                log.add_problem(problem, row)
    if log:
        raise InvalidInputError(log.get_problems())
    if not rows:
        raise source.build_error("Has no rows.", code="no_rows")
    return compute_agreement([row.human for row in rows], [row.judge for row in rows])
