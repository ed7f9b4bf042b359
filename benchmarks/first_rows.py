"""Time from opening a run's page to its first visible row, and the bytes sent, in Chromium.

    python -m benchmarks.first_rows [--cases 2000] [--repeat 7]
    python -m benchmarks.first_rows --url http://127.0.0.1:PORT/PAGE --row SELECTOR

The first form makes a W1 run and serves it. The second times any other local page the same way.
Every load has an empty cache and a 1440 x 900 window. The bytes are all that the page fetches,
headers included. The server's first load is reported separately from the median of the rest.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, StorageState, sync_playwright

from benchmarks.harness import EVALWORKS, measure_command, start_mock_provider, write_suite

ROW_SELECTOR = "#results tbody tr"
# Timed in the page, to exclude driver overhead. A timeout set in a frame fires after the paint.
_FIRST_ROW_SCRIPT = """window.firstRow = new Promise((resolve) => {
  const poll = () => {
    const box = document.querySelector(%r)?.getBoundingClientRect();
    if (box?.height && box.top < innerHeight) setTimeout(() => resolve(performance.now()));
    else requestAnimationFrame(poll);
  };
  requestAnimationFrame(poll);
})"""


def measure_page_load(
    browser: Browser, url: str, row_selector: str, session: StorageState | None
) -> tuple[float, int]:
    """Return the milliseconds to the first visible row and the bytes transferred."""
    with browser.new_context(
        viewport={"width": 1440, "height": 900}, storage_state=session
    ) as context:
        page, sizes = context.new_page(), list[int]()
        page.add_init_script(_FIRST_ROW_SCRIPT % row_selector)
        network = context.new_cdp_session(page)
        network.on(
            "Network.loadingFinished", lambda event: sizes.append(event["encodedDataLength"])
        )
        network.send("Network.enable")
        # Exclude the start-up of the new window from the page's time.
        page.wait_for_timeout(1000)
        page.goto(url, wait_until="commit")
        milliseconds = page.wait_for_function("window.firstRow", timeout=120_000).json_value()
        page.wait_for_timeout(1000)
    return milliseconds, sum(sizes)


@contextmanager
def serve_run(browser: Browser, case_count: int) -> Iterator[tuple[str, StorageState]]:
    """Yield the URL of a W1 run on a new server, and an authenticated session."""
    with tempfile.TemporaryDirectory() as name:
        directory, env = Path(name), {"EVALWORKS_HOME": f"{name}/home"}
        with start_mock_provider() as provider:
            measure_command(
                [EVALWORKS, "run", write_suite(directory, provider.url, case_count)], directory, env
            )
        measure_command([EVALWORKS, "export", "latest"], directory, env)
        key = re.findall(r'"run_id": ?"(.+?)"', (directory / "output.txt").read_text())[0]
        command = [EVALWORKS, "serve", "--port", "0"]
        with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE) as server:
            try:
                link = next(line for line in server.stdout or () if b"/join/" in line).decode()
                yield (
                    f"{link.partition('/join/')[0].strip()}/runs/{key}",
                    _accept_invitation(browser, link),
                )
            finally:
                server.terminate()


def _accept_invitation(browser: Browser, link: str) -> StorageState:
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(link.strip())
        page.fill("[name=username]", "benchmark")
        for field in page.locator("[type=password]").all():
            field.fill("nothing here is secret")
        page.click("form .primary")
        page.wait_for_selector(".topbar")
        return context.storage_state()


def print_load_times(
    browser: Browser, url: str, row_selector: str, session: StorageState | None, repeat_count: int
) -> None:
    (first, _), *rest = (
        measure_page_load(browser, url, row_selector, session) for _ in range(repeat_count + 1)
    )
    times, sizes = zip(*rest, strict=True)
    print(f"first row in {median(times):,.0f} ms, median of {repeat_count}", end=" ")
    print(f"({min(times):,.0f} to {max(times):,.0f}; the server's first load {first:,.0f})")
    print(f"{median(sizes) / 1000:,.0f} KB transferred")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--repeat", type=int, default=7)
    parser.add_argument("--url", help="time this page instead")
    parser.add_argument("--row", default=ROW_SELECTOR, help="a CSS selector for its rows")
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        if arguments.url:
            print_load_times(browser, arguments.url, arguments.row, None, arguments.repeat)
            return
        with serve_run(browser, arguments.cases) as (url, session):
            print_load_times(browser, url, arguments.row, session, arguments.repeat)


if __name__ == "__main__":
    main()
