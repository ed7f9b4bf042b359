"""The matrix and comparison pages, in Chromium."""

from tests.support.browser import assert_accessible, call_in_thread


def test_the_pages_are_accessible(create_three_run_matrix, page_as, live_server):
    url, page = call_in_thread(create_three_run_matrix), page_as("editor")

    page.goto(live_server.url + url)
    assert_accessible(page)
    page.get_by_role("link", name="Too few cases to tell").click()
    page.get_by_role("heading", name="Too few cases to tell").wait_for()
    assert_accessible(page)
