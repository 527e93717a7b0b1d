// Loss, gradient norm and loss scale over one step axis, under a lane of marks for findings and one for incidents.

import { fill, h, hideTip, s, showTip } from "./dom.js";
import { number, whole } from "./format.js";
import { SHAPES, gravest, icon, kindOf, shape } from "./marks.js";
import { stepScale, valueScale } from "./scales.js";

const SERIES = [
  { name: "loss", label: "Loss", height: 104 },
  { name: "grad_norm", label: "Gradient norm", height: 76 },
  { name: "loss_scale", label: "Loss scale", height: 48, base: 2 },
];
const LANE = 24;
const GAP = 10;
const MARK_WIDTH = 13;
const MOST_DOTS = 40; // with so few points, the line between them is mostly a guess: show which are real

export function createTimeline({ select, zoom }) {
  const legend = h("div.legend");
  const reset = h("button.link", { onclick: () => zoom(null) }, "Reset zoom");
  const hint = h("span.muted", "drag to zoom");
  const plot = h("div.plot");
  const element = h("section.card.timeline", h("header", h("h2", "Timeline"), hint, reset, legend), plot);

  function update({ overview, range, zoomed, selected }) {
    const present = new Set([...overview.findings, ...overview.incidents].map(kindOf));
    fill(
      legend,
      [...SHAPES.keys()].filter((kind) => present.has(kind)).map((kind) => h("span", icon(kind), kind)),
    );
    if (
      Object.values(overview.scalars)
        .flat()
        .some(([, value]) => value === null)
    )
      legend.append(h("span", h("i.hole"), "not finite"));
    [reset.hidden, hint.hidden] = [!zoomed, zoomed];
    fill(plot, chart(overview, stepScale(range, plot.clientWidth), selected, { select, zoom }));
  }
  return { element, update };
}

function chart(overview, x, selected, actions) {
  const inView = (record) => record.x >= x.start && record.x <= x.end;
  const lanes = [
    ["Findings", overview.findings],
    ["Incidents", overview.incidents],
  ].filter(([, all]) => all.length);
  const top = lanes.length * LANE + 4;
  let bottom = top;
  const panels = SERIES.filter(({ name }) => overview.scalars[name]).map((series) => {
    const drawn = panel(series, overview.scalars[series.name], x, bottom);
    bottom += series.height + GAP;
    return drawn;
  });
  const rule = (record, kind) =>
    s(`line.rule.${kind}`, { x1: x.at(record.x), x2: x.at(record.x), y1: top, y2: bottom - GAP });
  const stages = overview.findings.filter((record) => kindOf(record) === "stage" && inView(record));
  return s(
    "svg",
    { width: "100%", height: bottom + 12 },
    panels,
    panels.length > 0 && [
      stages.slice(0, 200).map((record) => rule(record, "stage")),
      selected && inView(selected) && [onset(selected, x, top, bottom - GAP), rule(selected, kindOf(selected))],
    ],
    x.ticks.map((step) => s("text.tick", { x: x.at(step), y: bottom + 6, "text-anchor": "middle" }, whole(step))),
    s("text.tick", { x: 0, y: bottom + 6 }, "logger step"),
    pointerArea(overview.scalars, x, top, Math.max(top, bottom - GAP), actions.zoom),
    lanes.map(([label, records], index) =>
      lane(label, records.filter(inView), x, index * LANE + 12, selected, actions),
    ),
  );
}

function panel({ name, label, height, base }, all, x, top) {
  // One point beyond each edge, so that a zoomed line reaches the edges.
  const points = all.filter(
    (_, index) => (all[index + 1] ?? all[index])[0] >= x.start && (all[index - 1] ?? all[index])[0] <= x.end,
  );
  const y = valueScale(
    points.map(([, value]) => value).filter((value) => value !== null),
    base,
  );
  const at = (value) => height - 7 - y.share(value) * (height - 14);
  let [line, dots, holes] = ["", "", ""];
  points.forEach(([step, value], index) => {
    const left = x.at(step).toFixed(1);
    const alone = points[index - 1]?.[1] == null && points[index + 1]?.[1] == null;
    if (value !== null && (alone || points.length <= MOST_DOTS)) dots += `M${left} ${at(value).toFixed(1)}h0.01`;
    if (value === null) holes += `M${left} 0v7`;
    else if (points[index - 1]?.[1] == null) line += `M${left} ${at(value).toFixed(1)}`;
    else line += base === 2 ? `H${left}V${at(value).toFixed(1)}` : `L${left} ${at(value).toFixed(1)}`;
  });
  const width = x.right - x.left;
  const tickText = (value) =>
    base === 2 && y.kind === "log" ? ["2", s("tspan.power", { dy: -4 }, Math.log2(value))] : number(value);
  return s(
    `g.series.${name}`,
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
      s("path.line", { d: line }),
      s("path.line.dots", { d: dots }),
      s("path.holes", { d: holes }),
    ),
  );
}

/** From the start of a divergence to its end. The onset counts batches, so it is scaled to the logger's steps. */
function onset(record, x, top, bottom) {
  if (record.onset == null || record.onset >= record.step) return null;
  const left = Math.max(x.left, x.at((record.x * record.onset) / record.step));
  return s(`rect.onset.${kindOf(record)}`, {
    x: left,
    y: top,
    width: Math.max(0, x.at(record.x) - left),
    height: bottom - top,
  });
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
    `${record.cause ?? record.code} (${record.action ?? record.severity})`,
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

/** Reads values under the pointer, and zooms to what is dragged over. */
function pointerArea(scalars, x, top, bottom, zoom) {
  const band = s("rect.band", { y: top, height: bottom - top, width: 0 });
  let anchor = null;
  const pixel = (event) => {
    const origin = band.ownerSVGElement.getBoundingClientRect().left;
    return Math.min(x.right, Math.max(x.left, event.clientX - origin));
  };
  const area = s("rect.area", {
    x: x.left,
    y: top,
    width: x.right - x.left,
    height: bottom - top,
    onpointerdown(event) {
      anchor = pixel(event);
      area.setPointerCapture(event.pointerId);
    },
    onpointermove(event) {
      const here = pixel(event);
      band.setAttribute("x", Math.min(anchor ?? here, here));
      band.setAttribute("width", Math.max(1, Math.abs((anchor ?? here) - here)));
      readout(event, scalars, x.step(here));
    },
    onpointerup(event) {
      const ends = [anchor ?? pixel(event), pixel(event)].sort((a, b) => a - b);
      anchor = null;
      if (ends[1] - ends[0] > 5) zoom([Math.floor(x.step(ends[0])), Math.ceil(x.step(ends[1]))]);
    },
    onpointerleave() {
      band.setAttribute("width", 0);
      hideTip();
    },
    ondblclick: () => zoom(null),
  });
  return [band, area];
}

function readout(event, scalars, step) {
  const nearest = (points) =>
    points.reduce((best, point) => (Math.abs(point[0] - step) < Math.abs(best[0] - step) ? point : best));
  const found = SERIES.filter(({ name }) => scalars[name]).map(({ name, label }) => [label, nearest(scalars[name])]);
  if (!found.length) return;
  const [at] = nearest(found.map(([, point]) => point));
  const rows = found.map(([label, [own, value]]) => [label, number(value) + (own === at ? "" : ` (at ${whole(own)})`)]);
  showTip(event, `Logger step ${whole(at)}`, rows);
}
