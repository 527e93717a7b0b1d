// The overview of all runs, the worst first.

import { fill, h, whenChanged } from "./dom.js";
import { ago, plural, whole } from "./format.js";
import { linkTo } from "./link.js";

const COLUMNS = ["Run", "Verdict", "Main cause", "Steps", "Steps lost", "Last sign of life"];

export function createSweep({ chooseRun }) {
  let [runs, level] = [[], null];
  const filter = h("input", { type: "search", placeholder: "Filter runs", "aria-label": "Filter runs", oninput: draw });
  const [title, levels, body] = [h("h1"), h("div.levels"), h("tbody")];
  const heads = COLUMNS.map((name) => h("th", { scope: "col" }, name));
  const table = h("table", h("thead", h("tr", heads)), body);
  const element = h("section.card.sweep", h("header", title, levels, filter), h("div.scroller", table));
  const changed = whenChanged();

  function update(view) {
    runs = view.runs;
    changed([runs.map((run) => ({ ...run, heard: run.heard && ago(run.heard) }))], draw);
  }

  function draw() {
    const byTitle = Map.groupBy(runs, (run) => run.title);
    if (!byTitle.has(level)) level = null;
    const text = filter.value.toLowerCase();
    const matches = (run) => [run.run, mainCause(run) ?? ""].some((part) => part.toLowerCase().includes(text));
    const shown = (byTitle.get(level) ?? runs).filter(matches);
    fill(title, plural(runs.length, "run"));
    fill(levels, [...byTitle.values()].map(chip));
    fill(body, shown.length ? shown.map(row) : h("tr", h("td.muted", { colspan: COLUMNS.length }, "No run matches.")));
  }

  function chip(same) {
    const [first] = same;
    function toggle() {
      level = level === first.title ? null : first.title;
      draw();
      levels.querySelector(`[data-key="${CSS.escape(first.title)}"]`).focus();
    }
    const state = { "data-level": first.level, "data-key": first.title, "aria-pressed": level === first.title };
    return h("button.chip", { ...state, onclick: toggle }, h("b", whole(same.length)), " ", first.title.toLowerCase());
  }

  function row(run) {
    const link = { ...linkTo({ run: run.run }, () => chooseRun(run.run)), "data-key": `run ${run.run}` };
    const more = remark(run);
    return h(
      "tr",
      { "data-level": run.level },
      h("th", { scope: "row" }, run.has_data ? h("a.link", link, run.run) : run.run),
      h("td.judged", h("b", run.title), more && h("span.muted", { title: more }, " ", more)),
      h("td.cause", mainCause(run), run.causes.length > 0 && h("span.muted", ` ×${whole(run.causes[0][1])}`)),
      h("td.figure", run.steps === null ? "–" : whole(run.steps)),
      h("td.figure.lost", run.is_guarded ? whole(run.lost_steps) : "–"),
      h("td.figure.heard", { title: run.heard && new Date(run.heard * 1000).toLocaleString() }, lastSign(run)),
    );
  }
  return { element, update };
}

/** The reason, where it says more than the title. A recovered run says how it differs from its neighbours in a sweep. */
function remark({ level, reason, remedies, bad_samples: samples }) {
  if (level !== "recovered") return ["healthy", "running"].includes(level) ? null : reason;
  const changes = remedies.map(({ name }) => `with the remedy ${name}`);
  return [...changes, ...(samples ? [plural(samples, "bad sample")] : [])].join(", ");
}

const mainCause = ({ causes, warning_codes: warnings }) => causes[0]?.[0] ?? warnings[0];

function lastSign({ heard, state, is_silent: isSilent }) {
  if (!heard) return "–";
  return [state === "running" && !isSilent && h("span.live", "running, "), ago(heard)];
}
