from engine.core.exceptions import InvalidInputError
from runs.models import Run
from runs.selectors.runs import get_run
from tests.support.runs import build_recorded_suite, expect_error


def test_ambiguous_id_prefix_is_rejected(queue_suite):
    for key in ("abc1", "abc2"):
        Run.objects.filter(pk=queue_suite(build_recorded_suite("yes")).pk).update(key=key)

    with expect_error(InvalidInputError, "ambiguous_run_id"):
        get_run("abc")
    assert get_run("ABC2").key == "abc2"
