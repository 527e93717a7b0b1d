"""How long the NaNGuard tab takes to open on a large run. Needs Playwright, and Chromium on the PATH.

The time runs from the click on the tab until the verdict, the timeline, the heat map and an incident are painted.
TensorBoard has read the event files by then; for the first opening the plugin has parsed none of them.
"""

import argparse
import json
import statistics
import sys
import tempfile
import urllib.request
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.dashboard import harness, logs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--incidents", type=int, default=1000)
    parser.add_argument("--layers", type=int, default=1000)
    parser.add_argument("--columns", type=int, default=200, help="of each of the two heat maps")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, harness.chromium() as browser:
        logs.large(folder, args.incidents, args.layers, args.columns)
        with logs.Log(folder, "sentinel") as log:  # TensorBoard reads this file last
            log.writer.add_scalar("loaded", 1, 0)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        print(f"{args.incidents} incidents, {args.layers} layers, 2 x {args.columns} columns: {size / 1e6:.0f} MB")
        for fast in ("true", "false"):
            first, again = zip(*(measure(browser, folder, fast) for _ in range(args.repeats)))
            print(f"--load_fast={fast:5}  first opening {spread(first)}  later {spread(again)}")


def measure(browser, folder, fast):
    with harness.tensorboard(folder, f"--load_fast={fast}") as url:
        harness.wait_for(lambda: "loaded" in scalar_tags(url), "the event files to be read", seconds=600)
        return open_once(browser, url), open_once(browser, url)


def scalar_tags(url):
    with urllib.request.urlopen(f"{url}data/plugin/scalars/tags") as response:
        return json.load(response).get(".", {})


def open_once(browser, url):
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.goto(url, wait_until="networkidle")
    # Timed in the page: Playwright spends about a second on finding the tab before it clicks.
    page.evaluate("addEventListener('pointerdown', () => (window.clicked = Date.now()), true)")
    page.get_by_role("tab", name="NaNGuard").click()
    frame = page.wait_for_selector("iframe[src*=nanguard]").content_frame()
    frame.wait_for_function("['.mark', 'canvas', '.guilty'].every((part) => document.querySelector(part))")
    frame.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    seconds = page.evaluate("Date.now() - clicked") / 1000
    page.close()
    return seconds


def spread(seconds):
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


if __name__ == "__main__":
    main()
