"""How long the NaNGuard tab takes to open on a large run, and on a sweep. Needs Playwright, and Chromium on the PATH.

The time runs until the verdict, the timeline, the heat map and an incident are painted; for the sweep, until its
overview is. TensorBoard's share ends when it asks for our first script. Each visit has an empty browser cache, and each
repeat a new server, which has read the event files. The sweep is made of copies of a few real runs.
"""

import argparse
import itertools
import json
import shutil
import statistics
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.dashboard import harness, logs, runs

PAINTED = {"run": [".mark", "canvas", ".guilty"], "sweep": [".sweep tbody tr"]}
LOADERS = {"fast": "--load_fast=true", "python": "--load_fast=false"}

# The page times itself. Playwright's own searches would run on its main thread, and take seconds in TensorBoard's DOM.
STOPWATCH = """(parts) => {
    if (window === top) return;
    const observer = new MutationObserver(() => {
        if (!parts.every((part) => document.querySelector(part))) return;
        observer.disconnect();
        requestAnimationFrame(() => setTimeout(report));
    });
    observer.observe(document, { childList: true, subtree: true });
    function report() {
        const start = top.clicked ?? top.performance.timeOrigin;
        const times = [performance.now(), performance.getEntriesByType("resource")[0].startTime];
        console.log("stopwatch", ...times.map((time) => (performance.timeOrigin + time - start) / 1000));
    }
}"""
CLICK = """() => {
    window.clicked = performance.timeOrigin + performance.now();
    document.querySelector("[data-plugin-id=nanguard]").click();
}"""


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    total: float
    tensorboard: float


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", nargs="+", choices=PAINTED, default=list(PAINTED))
    parser.add_argument("--loaders", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--incidents", type=int, default=1000)
    parser.add_argument("--layers", type=int, default=1000)
    parser.add_argument("--columns", type=int, default=200, help="of each of the two heat maps")
    parser.add_argument("--runs", type=int, default=200, help="of the sweep")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    print(f"run: {args.incidents} incidents, {args.layers} layers, 2 x {args.columns} columns; sweep: {args.runs} runs")
    with tempfile.TemporaryDirectory() as scratch, harness.chromium() as browser:
        for kind in args.pages:
            folder = Path(scratch, kind)
            if kind == "run":
                logs.large(folder, args.incidents, args.layers, args.columns)
            else:
                write_sweep(folder, args.runs)
            count = add_sentinels(folder)
            for loader in args.loaders:
                repeats = [measure(browser, folder, count, loader, PAINTED[kind]) for _ in range(args.repeats)]
                for visit, timings in zip(VISITS, zip(*repeats)):
                    print(f"{kind:5}  {loader:6}  {visit:31}  {shares(timings)}", flush=True)


def write_sweep(folder, count):
    real = runs.make(folder.with_name("real"), [runs.healthy, runs.stopped, runs.healed, runs.dirty, runs.no_callback])
    for number, run in zip(range(count), itertools.cycle(real.values())):
        shutil.copytree(run.folder, folder / f"version_{number}", ignore=shutil.ignore_patterns("nanguard"))


def add_sentinels(folder):
    """Gives each run a file that TensorBoard reads last, and counts them."""
    names = {file.parent for file in folder.rglob("events.*")}
    for name in names:
        with logs.Log(name, "sentinel") as log:
            log.writer.add_scalar("loaded", 1, 0)
    return len(names)


def measure(browser, folder, count, loader, parts):
    with harness.tensorboard(folder, LOADERS[loader]) as url:
        harness.wait_for(lambda: loaded_runs(url) == count, "the event files to be read", seconds=600)
        return [timed(browser, url, parts, visit) for visit in VISITS.values()]


def loaded_runs(url):
    with urllib.request.urlopen(f"{url}data/plugin/scalars/tags") as response:
        return sum("loaded" in tags for tags in json.load(response).values())


def timed(browser, url, parts, visit):
    with browser.new_page(viewport={"width": 1440, "height": 900}) as page:
        page.set_default_timeout(120_000)
        page.add_init_script(f"({STOPWATCH})({json.dumps(parts)})")
        with page.expect_console_message(lambda message: message.text.startswith("stopwatch")) as said:
            visit(page, url)
        return Timing(*map(float, said.value.text.split()[1:]))


def click_when_idle(page, url):
    """The network is quiet long before TensorBoard has drawn its own first tab, so this goes by the page's CPU time."""
    page.goto(url)
    page.wait_for_function("performance.getEntriesByType('resource').some(({ name }) => name.includes('timeSeries'))")
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable")

    def cpu_seconds():
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "ProcessTime")

    def is_idle():
        before = cpu_seconds()
        page.wait_for_timeout(500)
        return cpu_seconds() - before < 0.02

    harness.wait_for(is_idle, "TensorBoard's page to be idle")
    page.evaluate(CLICK)


def follow_link(page, url):
    page.goto(f"{url}#nanguard")


VISITS = {
    "click in a loaded TensorBoard": click_when_idle,
    "cold load of a link to the tab": follow_link,
}


def shares(timings):
    totals = [timing.total for timing in timings]
    theirs = statistics.median(timing.tensorboard for timing in timings)
    spread = f"{statistics.median(totals):.2f} s ({min(totals):.2f} to {max(totals):.2f})"
    return f"{spread}, of which TensorBoard's own {theirs:.2f} s"


if __name__ == "__main__":
    main()
