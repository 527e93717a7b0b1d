// Loss, gradient norm and loss scale over one step axis, under a lane of marks for findings and one for incidents.

import { cursorArea } from "./cursor.js";
import { fill, h, hideTip, s, showTip } from "./dom.js";
import { number, whole } from "./format.js";
import { SHAPES, deed, gravest, icon, kindOf, shape } from "./marks.js";
import { stepScale, valueScale } from "./scales.js";

const PANELS = [
  { measure: "loss", label: "Loss", height: 104 },
  { measure: "grad_norm", label: "Gradient norm", height: 76 },
  { measure: "loss_scale", label: "Loss scale", height: 48, base: 2 },
];
const LANE = 24;
const GAP = 10;
const MARK_WIDTH = 13;
const MOST_DOTS = 40; // with so few points, the line between them is mostly a guess: show which are real
const MOST_RULES = 200;
const NOTE_WIDTH = 120;
const HUES = 4;

export function createTimeline({ select, zoom }) {
  const legend = h("div.legend");
  const reset = h("button.link", { onclick: () => zoom(null) }, "Reset zoom");
  const hint = h("span.muted", { title: "Or focus it: arrow keys read values, + and - zoom" }, "drag to zoom");
  const plot = h("div.plot");
  const element = h("section.card.timeline", h("header", h("h2", "Timeline"), hint, reset, legend), plot);
  let memory = {};

  function update(view) {
    if (memory.run !== view.run) memory = { run: view.run };
    const lines = linesOf(view.curves);
    [reset.hidden, hint.hidden] = [!view.zoom, Boolean(view.zoom)];
    fill(legend, legendOf(view.overview, lines));
    fill(plot, chart(view, lines, stepScale(view.range, plot.clientWidth), { select, zoom, memory }));
  }
  return { element, update };
}

/** Where a batch has several updates, as in a GAN, each has lines of its own, under its optimizer's name. */
function linesOf(curves) {
  const names = new Map(curves.map(({ series, name }) => [series, name]));
  const order = [...names.keys()].sort((a, b) => a - b);
  return curves.map((curve) => {
    const { label } = PANELS.find(({ measure }) => measure === curve.measure);
    if (order.length === 1) return { ...curve, label };
    const namesakes = order.filter((series) => names.get(series) === curve.name);
    const owner = curve.name + (namesakes.length > 1 ? `, update ${namesakes.indexOf(curve.series) + 1}` : "");
    return { ...curve, owner, label: `${label} of ${owner}`, hue: `hue${order.indexOf(curve.series) % HUES}` };
  });
}

function legendOf({ findings, incidents }, lines) {
  const present = new Set([...findings, ...incidents].map(kindOf));
  const owners = new Map(lines.filter(({ owner }) => owner).map(({ owner, hue }) => [owner, hue]));
  return [
    [...owners].map(([owner, hue]) => h("span.owner", h(`i.${hue}`), owner)),
    [...SHAPES.keys()].filter((kind) => present.has(kind)).map((kind) => h("span", icon(kind), kind)),
    incidents.some(hasRolledBack) && h("span", h("i.undone"), "rolled back"),
    lines.some(({ points }) => points.some(([, value]) => value === null)) && h("span", h("i.hole"), "not finite"),
  ];
}

const hasRolledBack = (incident) => incident.restored_step !== null;

function chart({ overview, selected, whole: extent }, lines, x, actions) {
  const inView = (record) => record.x >= x.start && record.x <= x.end;
  const lanes = [
    ["Findings", overview.findings],
    ["Incidents", overview.incidents],
  ].filter(([, all]) => all.length);
  const top = lanes.length * LANE + 4;
  let below = top;
  const panels = PANELS.map((spec) => {
    const own = lines.filter(({ measure }) => measure === spec.measure);
    if (!own.length) return null;
    below += spec.height + GAP;
    return panel(spec, own, x, below - spec.height - GAP);
  });
  const bottom = Math.max(top, below - GAP);
  return s(
    "svg",
    { width: "100%", height: below + 12 },
    panels,
    lines.length > 0 && overlays(overview, selected, x, top, bottom),
    x.ticks.map((step) => s("text.tick.step", { x: x.at(step), y: below + 6, "text-anchor": "middle" }, whole(step))),
    s("text.tick", { x: 0, y: below + 6 }, "step (batch)"),
    lanes.map(([label, records], index) =>
      lane(label, records.filter(inView), x, index * LANE + 12, selected, actions),
    ),
    cursorArea({ lines, x, top, bottom, extent, ...actions }),
  );
}

/** What lies over all panels: stage changes, resumes, the steps that rollbacks undid, and the open record. */
function overlays({ findings, incidents, restarts, curves, verdict }, selected, x, top, bottom) {
  const inView = (step) => step >= x.start && step <= x.end;
  const rule = (step, kind) =>
    inView(step) && s(`line.rule.${kind}`, { x1: x.at(step), x2: x.at(step), y1: top, y2: bottom });
  function span(from, to, kind, label) {
    const [left, right] = [x.at(Math.max(x.start, from)), x.at(Math.min(x.end, to))];
    const box = { x: left, y: top, width: right - left, height: bottom - top, "aria-label": label };
    return right > left && s(`rect.${kind}`, box);
  }
  function note(step, kind, text) {
    const flips = x.at(step) > (kind === "rollback" ? x.left + NOTE_WIDTH : x.right - NOTE_WIDTH);
    const place = { x: x.at(step) + (flips ? -5 : 5), y: top + 13, "text-anchor": flips ? "end" : "start" };
    return inView(step) && s(`text.note.${kind}`, place, text);
  }
  const undone = ({ restored_step: from, at }) => span(from, at, "undone", `rolled back from ${at} to ${from}`);
  const stages = findings.filter((record) => kindOf(record) === "stage" && inView(record.x));
  const rollbacks = incidents.filter((each) => hasRolledBack(each) && each.at >= x.start);
  return [
    stages.slice(0, MOST_RULES).map((record) => rule(record.x, "stage")),
    s("g.rollbacks", rollbacks.slice(0, MOST_RULES).map(undone)),
    restarts.map(({ step }) => step > 0 && [rule(step, "resume"), note(step, "resume", `resumed at ${whole(step)}`)]),
    elsewhere(restarts, curves, x, top),
    verdict.level === "diverged" && [
      span(verdict.onset, x.end, "onset.stop"),
      note(verdict.onset, "stop", `diverging since ${whole(verdict.onset)}`),
    ],
    selected && [
      span(Math.min(selected.onset ?? Infinity, selected.step), selected.at, `onset.${kindOf(selected)}`),
      rule(selected.x, kindOf(selected)),
      selected.restored_step != null && [
        rule(selected.restored_step, "rollback"),
        note(selected.restored_step, "rollback", `restored to ${whole(selected.restored_step)}`),
      ],
    ],
  ];
}

/** A checkpoint brings its records into a new log folder, but not its curves. */
function elsewhere(restarts, curves, x, top) {
  const first = Math.min(...curves.map(({ points }) => points[0][0]));
  const right = x.at(Math.min(x.end, first));
  const place = { x: (x.left + right) / 2, y: top + PANELS[0].height / 2, "text-anchor": "middle" };
  const isMissing = restarts.some(({ step }) => step > 0 && step <= first) && right - x.left > 2 * NOTE_WIDTH;
  return isMissing && s("text.note.resume", place, "these curves are in the earlier log folder");
}

function panel({ measure, label, height, base }, lines, x, top) {
  const shown = lines.map((line) => ({ ...line, points: reaching(line.points, x) }));
  const values = shown.flatMap(({ points }) => points.map(([, value]) => value));
  const y = valueScale(
    values.filter((value) => value !== null),
    base,
  );
  const at = (value) => height - 7 - y.share(value) * (height - 14);
  const width = x.right - x.left;
  const tickText = (value) =>
    base === 2 && y.kind === "log" ? ["2", s("tspan.power", { dy: -4 }, Math.log2(value))] : number(value);
  return s(
    `g.series.${measure}`,
    { transform: `translate(0 ${top})` },
    s("rect.ground", { x: x.left, width, height, rx: 3 }),
    s("text.label", { y: 14 }, label),
    base !== 2 && s("text.tick", { y: 29 }, y.kind),
    y.ticks.map((value) => [
      s("line.grid", { x1: x.left, x2: x.right, y1: at(value), y2: at(value) }),
      s("text.tick", { x: x.left - 7, y: at(value) + 4, "text-anchor": "end" }, tickText(value)),
    ]),
    s(
      "svg",
      { x: x.left - 2, width: width + 4, height, viewBox: `${x.left - 2} 0 ${width + 4} ${height}` },
      shown.map((line) => paths(line, x, at, base === 2)),
    ),
  );
}

/** One point beyond each edge, so that a zoomed line reaches the edges. */
function reaching(all, x) {
  return all.filter(
    (_, index) => (all[index + 1] ?? all[index])[0] >= x.start && (all[index - 1] ?? all[index])[0] <= x.end,
  );
}

function paths({ points, hue }, x, at, isStepwise) {
  let [line, dots, holes] = ["", "", ""];
  points.forEach(([step, value], index) => {
    const left = x.at(step).toFixed(1);
    const alone = points[index - 1]?.[1] == null && points[index + 1]?.[1] == null;
    if (value !== null && (alone || points.length <= MOST_DOTS)) dots += `M${left} ${at(value).toFixed(1)}h0.01`;
    if (value === null) holes += `M${left} 0v7`;
    else if (points[index - 1]?.[1] == null) line += `M${left} ${at(value).toFixed(1)}`;
    else line += isStepwise ? `H${left}V${at(value).toFixed(1)}` : `L${left} ${at(value).toFixed(1)}`;
  });
  const drawn = [s("path.line", { d: line }), s("path.line.dots", { d: dots }), s("path.holes", { d: holes })];
  return s(hue ? `g.${hue}` : "g", drawn);
}

function lane(label, records, x, middle, selected, { select }) {
  const clusters = [];
  for (const record of [...records].sort((a, b) => a.x - b.x)) {
    const last = clusters.at(-1);
    if (last && x.at(record.x) - x.at(last[0].x) < MARK_WIDTH) last.push(record);
    else clusters.push([record]);
  }
  return s(
    "g",
    { transform: `translate(0 ${middle})` },
    s("text.label", { y: 4 }, label),
    s("line.grid", { x1: x.left, x2: x.right }),
    clusters.map((members) => mark(members, x, selected, select)),
  );
}

/** Marks that would overlap are one; each click on it opens the next of them. */
function mark(members, x, selected, select) {
  const current = members.findIndex(({ id }) => id === selected?.id);
  const shown = members[current] ?? gravest(members);
  const open = () => select(current < 0 ? shown : members[(current + 1) % members.length]);
  const describe = (record) => [
    `step ${whole(record.step)}`,
    `${record.cause ?? record.code} (${"cause" in record ? deed(record) : record.severity})`,
  ];
  const title = members.length > 1 ? `${whole(members.length)} here: click again for the next` : "Click to open";
  return s(
    `g.mark.${kindOf(shown)}`,
    {
      transform: `translate(${x.at(members.length > 3 ? members[0].x : shown.x)})`,
      role: "button",
      tabindex: 0,
      "data-key": `mark ${members[0].id}`,
      "aria-label": describe(shown).join(": "),
      "aria-pressed": current >= 0,
      onclick: open,
      onkeydown: (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), open()),
      onpointermove: (event) => showTip(event, title, members.slice(0, 6).map(describe)),
      onpointerleave: hideTip,
    },
    s("circle.halo", { r: 9.5 }),
    s("rect.target", { x: -MARK_WIDTH / 2, y: -LANE / 2, width: MARK_WIDTH, height: LANE }),
    shape(kindOf(shown)),
    members.length > 1 && s("path.more", { d: "M-3.5 8.5h7" }),
  );
}
