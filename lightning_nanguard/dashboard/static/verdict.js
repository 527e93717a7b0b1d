// The top of the page: how the run went, in one line, and the choice of run.

import { fill, h, whenChanged } from "./dom.js";
import { ago, plural, whole } from "./format.js";

const TITLES = {
  healthy: "Healthy",
  warned: "Finite, with warnings",
  recovered: "Recovered",
  unhandled: "Not recovered",
  stopped: "Stopped",
  unguarded: "No warnings",
};
const total = ({ causes }) => causes.reduce((sum, [, count]) => sum + count, 0);

export function createVerdict({ chooseRun }) {
  const selector = h("select.run", { "aria-label": "Run", onchange: () => chooseRun(selector.value) });
  const [line, notes] = [h("div.line"), h("div.notes")];
  const element = h("section.card.verdict", h("div.top", line, selector), notes);
  const [runsChanged, verdictChanged] = [whenChanged(), whenChanged()];

  function update({ runs, run, verdicts, overview }) {
    const names = [...runs].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    runsChanged(names, () =>
      fill(
        selector,
        names.map((name) => h("option", { value: name })),
      ),
    );
    for (const option of selector.options) {
      const verdict = option.value === run && overview ? overview.verdict : verdicts.get(option.value);
      const label = h("span", option.value, verdict && ` · ${brief(verdict)}`).textContent;
      if (option.textContent !== label) option.textContent = label;
    }
    if (selector.value !== run) selector.value = run;
    if (!overview) return;
    const { verdict, written, passed_over: passedOver } = overview;
    const state = verdict.state === "running" ? `running, last heard ${ago(written)}` : verdict.state;
    verdictChanged([verdict, state, passedOver], () => {
      element.dataset.level = verdict.level;
      fill(line, h("h1", title(verdict)), h("span.facts", facts(verdict, state)), causes(verdict));
      fill(notes, verdict.remedies.map(remedy), passed(passedOver));
    });
  }
  return { element, update };
}

function title({ level, state }) {
  // A run that has not finished has come through its incidents so far, which is less than having recovered.
  return level === "recovered" && state !== "finished" ? "Incidents handled" : TITLES[level];
}

function brief(verdict) {
  const count = total(verdict) ? `, ${plural(total(verdict), "incident")}` : "";
  return title(verdict).toLowerCase() + count;
}

function facts(verdict, state) {
  const guarded = verdict.state !== null;
  return [
    state !== "stopped" && state,
    guarded && plural(verdict.steps, "step"),
    total(verdict)
      ? plural(total(verdict), "incident")
      : guarded
        ? "no incidents"
        : "monitors only: no guard was checking for NaN",
    total(verdict) && `${plural(verdict.lost_steps, "step")} lost`,
    verdict.rollbacks && plural(verdict.rollbacks, "rollback"),
    verdict.warnings && plural(verdict.warnings, "warning"),
  ]
    .filter(Boolean)
    .join(" · ");
}

function causes(verdict) {
  return h(
    "span.causes",
    verdict.causes.map(([cause, count]) => h("span.chip", h("b", whole(count)), " ", cause)),
  );
}

function remedy({ name, change, fix }) {
  return h(
    "p.remedy",
    h("span.muted", "Remedy in force: "),
    h("b", name),
    change && ` (${change})`,
    fix && [h("span.muted.then", " Lasting fix: "), fix],
  );
}

function passed({ damaged, newer }) {
  return [
    damaged > 0 && h("p.passed", `Passed over ${plural(damaged, "damaged record")}.`),
    newer > 0 &&
      h("p.passed", `Passed over ${plural(newer, "record")} from a later version: upgrade lightning-nanguard.`),
  ];
}
