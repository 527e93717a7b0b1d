// The open incident or finding.

import { fill, h, whenChanged } from "./dom.js";
import { basename, number, printable, whole } from "./format.js";
import { icon, inEvaluation, kindOf } from "./marks.js";

const SYMPTOMS = new Map([
  ["exception", "Exception"],
  ["spike", "Loss spike"],
  ["regression", "The model got worse"],
]);
const ROWS = { source: "Source", behind: "Masked", backward: "Backward", library: "Library", partial: "Incomplete" };
const MOST_SAMPLES = 24;
const MOST_HOPS = 8;

export function createDetail({ select }) {
  const [heading, pager, body] = [h("div.heading"), h("div.pager"), h("div.body")];
  const element = h("section.card.detail", h("header", heading, pager), body);
  const [changed, pagerChanged] = [whenChanged(), whenChanged()];

  function update({ run, overview, selected, incident }) {
    element.hidden = !selected;
    if (!selected) return;
    const isIncident = "cause" in selected;
    if (isIncident && incident?.id !== selected.id) return; // still loading: the last one stays until then
    const family = isIncident ? overview.incidents.filter(({ group }) => group === selected.group) : [];
    const index = family.findIndex(({ id }) => id === selected.id);
    const turn = (by, label, text) =>
      h(
        "button",
        {
          "aria-label": label,
          "data-key": label,
          "aria-disabled": !family[index + by], // a disabled button would lose the focus
          onclick: () => family[index + by] && select(family[index + by]),
        },
        text,
      );
    pagerChanged([run, selected.id, family.length], () => {
      fill(
        pager,
        family.length > 1 && [
          turn(-1, "Previous repeat", "‹"),
          `${whole(index + 1)} of ${whole(family.length)}`,
          turn(1, "Next repeat", "›"),
        ],
      );
    });
    changed([run, selected.id], () => {
      fill(
        heading,
        icon(kindOf(selected)),
        h("h2", selected.cause ?? selected.code),
        h("span.muted", `step ${whole(selected.step)}`),
      );
      fill(body, isIncident ? incidentBody(incident, () => select(family[0])) : findingBody(selected));
    });
  }
  return { element, update };
}

function findingBody({ code, place, severity, message }) {
  return [
    h("p.muted", severity, place && [" in ", h("code", place)]),
    h("p.message", message),
    h("dl", entry("More", explain(code))),
  ];
}

/** A repeat shares its line and its fix with the first of its kind. That one's values and samples are its own. */
function incidentBody(incident, openFirst) {
  const { done, remedy, advice } = incident;
  const own = (name) => (incident.borrowed_fields.includes(name) ? null : incident[name]);
  const first = () => h("button.link", { onclick: openFirst }, `step ${whole(incident.repeat_of)}`);
  return [
    h("p.muted", circumstances(incident)),
    incident.borrowed && h("p.muted.repeat", "A repeat of the fault of ", first(), ", which has the full diagnosis."),
    own("explanation") && h("p.explanation", incident.explanation),
    source(incident),
    h(
      "dl",
      entry("Trigger", trigger(incident)),
      entry("Samples", samples(incident)),
      Object.entries(ROWS).map(([key, label]) => entry(label, incident.evidence?.[key], "evidence")),
      entry("Action", [
        h(`span.deed.${kindOf(incident)}`, incident.action),
        " ",
        done,
        remedy && [" (remedy ", h("b", remedy), ")"],
      ]),
      advice && h("div.fix", h("dt", "Fix"), h("dd", advice)),
      entry("Tested", experiments(own("experiments") ?? [])),
      entry("Path", path(own("path") ?? [], incident.file)),
      entry("Facts", facts(incident)),
      entry("Saved", incident.folder && h("code.folder", incident.folder)),
      entry("More", explain(incident.cause)),
    ),
  ];
}

const entry = (label, content, kind = label.toLowerCase()) =>
  content && h(`div.${kind}`, h("dt", label), h("dd", {}, content));
const explain = (code) => h("code.whole", "nanguard explain ", code);

/** Its description holds its name. */
function trigger({ trigger: name, evidence }) {
  return evidence?.trigger ?? (name && h("code", {}, name));
}

function circumstances(incident) {
  const { symptom, phase, epoch, batch_idx: batch, onset, restored_step: restored, rank, host, evidence } = incident;
  return [
    SYMPTOMS.get(symptom) ?? `Non-finite ${printable(symptom ?? "value")}`,
    phase && (inEvaluation({ phase }) ? `in ${phase}` : `${printable(phase)} phase`),
    epoch != null && `epoch ${printable(epoch)}${batch == null ? "" : `, batch ${printable(batch)}`}`,
    onset != null && `began at step ${whole(onset)}`,
    incident.action === "stop" && incident.at > incident.step && `stopped at step ${whole(incident.at)}`,
    restored != null && `restored to step ${whole(restored)}`,
    evidence?.ranks && rank != null && `rank ${printable(rank)}${host ? ` on ${printable(host)}` : ""}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function source({ file, line, place, evidence, source: given }) {
  if (!file && !place) return null;
  const all = (given ?? []).map(([at, text]) => [at, printable(text ?? "")]);
  const filled = ([, text]) => text.trim();
  const lines = all.slice(all.findIndex(filled), all.findLastIndex(filled) + 1);
  const indent = Math.min(...lines.map(([, text]) => text.search(/\S/)).filter((width) => width >= 0));
  function row([at, text]) {
    const code = h("code", text.slice(indent));
    code.style.setProperty("--indent", Math.max(0, text.search(/\S/) - indent));
    return h(at === line ? "div.guilty" : "div", h("span.number", {}, at), code);
  }
  return h(
    "figure.source",
    h(
      "figcaption",
      file && h("code", { title: file }, basename(file), line != null && [":", line]),
      place && [" in ", h("code", place)],
      place && evidence?.class && [" (", evidence.class, ")"],
    ),
    lines.length > 0 && h("pre", lines.map(row)),
  );
}

function experiments(all) {
  const outcome = ({ finite }) =>
    finite === true ? ["finite", "✓"] : finite === false ? ["failed", "✕"] : ["untried", "–"];
  const row = (item) =>
    h(`tr.${outcome(item)[0]}`, h("td", {}, item.change), h("td", h("span.sign", outcome(item)[1]), item.result));
  return all.length > 0 && h("table", all.map(row));
}

function samples({ samples: rows, sample_indices: indices, sample_ids: ids }) {
  const listed = (items) => [
    items.slice(0, MOST_SAMPLES).map(printable).join(", "),
    items.length > MOST_SAMPLES && ` and ${whole(items.length - MOST_SAMPLES)} more`,
  ];
  const parts = [
    indices?.length > 0 && [indices.length > 1 ? "data-set indices " : "data-set index ", h("b", listed(indices))],
    rows?.length > 0 && [rows.length > 1 ? "positions " : "position ", listed(rows), " in the batch"],
    ids?.length > 0 && [ids.length > 1 ? "ids " : "id ", h("code", listed(ids))],
  ].filter(Boolean);
  return parts.length > 0 && parts.map((part, index) => [index > 0 && h("span.muted", " · "), part]);
}

/** A long path shows its two ends, and the rest on request. */
function path(hops, home) {
  if (!hops.length) return null;
  const rows = hops.map((item) => hop(item, home));
  const middle = hops.length > MOST_HOPS ? rows.slice(MOST_HOPS - 3, -2) : [];
  for (const row of middle) row.hidden = true;
  const unfold = () => (middle.forEach((row) => (row.hidden = false)), fold.remove());
  const fold = h("tr", h("td", { colspan: 4 }, h("button.link", { onclick: unfold }, `${middle.length} more ops`)));
  if (middle.length) rows.splice(MOST_HOPS - 3, 0, fold);
  return h(
    "table",
    h(
      "tr",
      ["origin to symptom", "where", "largest input", "output"].map((text) => h("th", text)),
    ),
    rows,
  );
}

function hop({ op, phase, dtype, place, file, line, magnitude, count, size, value }, home) {
  const site = file ? `${basename(file)}:${printable(line ?? "?")}` : "";
  return h(
    "tr.hop",
    h("td", h("code", {}, op), phase === "backward" && !/backward/i.test(op) && h("span.muted", " backward")),
    h(
      "td",
      { title: site },
      place || file !== home ? h("code", {}, place || site) : line != null && h("span.muted", "line ", line),
      place && line != null && h("span.muted", " :", line),
    ),
    h("td", typeof magnitude === "number" ? number(magnitude) : "–"),
    h("td", {}, count, "/", size, " ", h("b.bad", {}, value), h("span.muted", " ", dtype)),
  );
}

function facts({ op, dtype, place, lost_steps: lost, evidence }) {
  const all = [["op", op], ["dtype", dtype], ["steps lost", lost], ...Object.entries(evidence ?? {})];
  const inCaption = (name, value) => name === "class" || (name === "module" && value === place);
  const hasRow = (name) => name === "trigger" || Object.hasOwn(ROWS, name);
  const shown = all.filter(([name, value]) => value && !inCaption(name, value) && !hasRow(name));
  return shown.length > 0 && shown.map(([name, value]) => h("span.fact", h("span.muted", name, ": "), value));
}
