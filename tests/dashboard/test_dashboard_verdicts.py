"""Real runs that end in every way: the console, `nanguard show` and the tab give each the same verdict."""

import json
import re

import pytest

from lightning_nanguard.cli import main

from . import harness, runs
from .harness import text

pytestmark = pytest.mark.xdist_group("dashboard")

ENDINGS = {
    "unprotected": r"Not finite: 20 updates had a non-finite loss, from step 20 on, and no guard protects this run",
    "diverged": r"Diverged: the loss has grown from 3\.2 to [\d.]+e\+2\d, since step 4[0-3]",
    "stopped": r"Stopped: .+",
    "out_of_memory": r"Crashed: OutOfMemoryError: CUDA out of memory\.",
    "killed": r"Silent: nothing since \d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+, and its process is gone",
    "regressed": r"Regressed: the model got worse from step 8\d on: .+",
    "only_reported": r"Not recovered: 1 incident only reported",
    "masked": r"Fault masked: the model, not the data, looks to be at fault \(domain-error\): 11 samples .+ 2 to 22",
    "interrupted": r"Interrupted: .+",
    "warned": r"Finite, with warnings: 1 warning \(untracked-parameter\)",
    "rescued": r"Recovered: .+",
    "requeued": r"Recovered: .+",
    "monitors_only": r"No guard: nothing protects this run from NaN",
    "healthy": r"Healthy: .+",
}
SAY_NOTHING = {"out_of_memory", "killed", "monitors_only", "healthy"}  # a traceback needs no summary


def verdict_in(output):
    return " ".join(re.search(r"^  Verdict +(.+(\n {10}.+)*)", output, re.MULTILINE)[1].split())


@pytest.mark.parametrize("name", ENDINGS)
def test_console_command_and_tab_agree(name, real, tab, capsys):
    run = real[name]
    assert main(["show", str(run.folder)]) == 0
    verdict = verdict_in(capsys.readouterr().out)
    assert re.fullmatch(ENDINGS[name], verdict)

    assert not run.said if name in SAY_NOTHING else verdict_in(run.said[-1]) == verdict

    page = tab(f"real/{name}")
    title = text(page, ".verdict h1")
    assert f"{title}: {page.text_content('.verdict .reason')}" == verdict
    assert page.text_content("select.run option:checked").startswith(f"real/{name} · {title.lower()}")
    is_green = page.evaluate("getComputedStyle(document.querySelector('.verdict h1')).color") == "rgb(28, 124, 74)"
    assert is_green == (name == "healthy")


def test_the_overview_lists_every_run_with_the_worst_first(real, tab, capsys):
    page = tab(None)
    page.get_by_label("Filter runs").fill("real/")
    cells = "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    rows = {name.removeprefix("real/"): rest for name, *rest in page.eval_on_selector_all(".sweep tbody tr", cells)}
    assert [name for name in rows if name in ENDINGS] == list(ENDINGS)

    assert rows["no_callback"][:4] == ["No guard nothing protects this run from NaN", "", "–", "–"]  # noqa: RUF001
    assert rows["accumulated"][:4] == ["Recovered 1 bad sample", "domain-error ×1", "200", "8"]  # noqa: RUF001
    assert (rows["healed"][0], rows["dirty"][0]) == ("Recovered with the remedy lower-rate", "Recovered 6 bad samples")
    assert all(re.fullmatch(r"just now|\d+ min ago", row[4]) for row in rows.values())

    assert main(["show", str(real["healthy"].folder.parent), "--json"]) == 0
    for shown in json.loads(capsys.readouterr().out)["runs"]:
        name = shown["folder"].removesuffix("/nanguard").rpartition("/")[2]
        assert rows.pop(name)[0].startswith(shown["title"]), name
    assert list(rows) == ["no_callback"]

    page.get_by_role("button", name="crashed").click()
    assert page.locator(".sweep tbody th").all_inner_texts() == ["real/out_of_memory"]
    page.get_by_role("button", name="crashed").press("Enter")
    page.get_by_label("Filter runs").fill("")


def test_a_stopped_run_shows_the_way_on(real, tab):
    page = tab("real/stopped")
    assert "Training has been diverging" in text(page, ".detail .explanation")  # the stop itself is only a repeat
    way_on = text(page, ".way-on")
    checkpoint = real["stopped"].folder / "nanguard" / "last-good.ckpt"
    assert checkpoint.exists()
    assert f'trainer.fit(model, ckpt_path="{checkpoint}")' in way_on
    assert 'NaNGuard(heal="all") has a remedy for this' in way_on
    assert "learning rate" in way_on


def test_a_run_that_fails_to_load_has_no_verdict(alone):
    page = alone("real/healthy")
    page.route("**/overview?*", lambda route: route.fulfill(status=500))
    harness.choose(page, "real/stopped")
    assert "Could not load" in text(page, ".trouble")
    assert text(page, ".verdict .line") == text(page, ".verdict .notes") == ""
    assert page.get_attribute(".verdict", "data-level") == "none"
    assert page.text_content("select.run option:checked") == "real/stopped"
    assert not page.is_visible(".timeline")

    page.unroute("**/overview?*")
    page.wait_for_selector(".verdict h1:text('Stopped')")


def test_a_link_survives_a_reload_back_and_a_path_prefix(page, python_loader_with_prefix):
    def frame_that_shows(heading):
        frame = page.wait_for_selector("iframe[src*=nanguard]").content_frame()
        frame.wait_for_selector(f".detail .heading:has-text('{heading}')")
        return frame

    frame = harness.open_tab(page, python_loader_with_prefix)
    harness.choose(frame, "real/dirty")
    first, second = (row // 8 for row in runs.BAD_TRAINING_ROWS[:2])
    harness.mark(frame, second).click()
    frame_that_shows(f"step {second}")
    assert page.url.startswith(f"{python_loader_with_prefix}")
    assert "#nanguard&nanguard.run=real%2Fdirty&nanguard.record=" in page.url

    page.go_back()
    frame_that_shows(f"step {first}")
    page.go_back()
    frame.wait_for_selector(".sweep")
    page.go_forward()
    page.go_forward()
    frame_that_shows(f"step {second}")

    page.reload()
    frame = frame_that_shows(f"step {second}")
    with page.expect_download() as download:
        frame.get_by_text("Download CSV").click()
    assert download.value.suggested_filename == "bad-samples.csv"


def test_a_link_to_what_is_not_there_says_so(tab):
    assert "no NaNGuard data of this run" in text(tab("deleted"), ".verdict")
