// Layers by time. In a deep model neighbours share a row, which shows the worst of them and opens on a click.

import { palette } from "./colours.js";
import { fill, h, hideTip, showTip, whenChanged } from "./dom.js";
import { number, plural, tail, whole } from "./format.js";
import { GUTTER, stepScale } from "./scales.js";

const MOST_ROWS = 32;
const TITLES = { headroom: "Headroom", gradient: "Gradient norm" };
const UNITS = { headroom: "bits below the dtype's maximum", gradient: "gradient norm" };

export function createHeatmap({ chooseMeasure }) {
  let [view, opened] = [null, null]; // `opened` is the set of names in the row that was clicked
  const redraw = (names) => ((opened = names), draw());
  const filter = h("input", {
    type: "search",
    placeholder: "Filter layers",
    "aria-label": "Filter layers",
    oninput: () => redraw(null),
  });
  const back = h("button.link", { hidden: true, onclick: () => redraw(null) }, "All layers");
  const [tabs, note, plot, key] = [h("div.tabs"), h("p.note"), h("div.plot"), h("div.key")];
  const element = h("section.card.heatmap", h("header", h("h2", "Layers"), tabs, back, filter), note, plot, key);
  const changed = whenChanged();

  function update(next) {
    if (view?.run !== next.run) [opened, filter.value] = [null, ""];
    view = next;
    const { measures } = view.overview.layers;
    element.hidden = !measures.length;
    const tab = (measure) => ({
      "aria-pressed": measure === view.measure,
      "data-key": measure,
      onclick: () => chooseMeasure(measure),
    });
    fill(
      tabs,
      measures.map((measure) => h("button", tab(measure), TITLES[measure])),
    );
    changed([view.layers?.key, view.range, view.theme, view.selected?.x, plot.clientWidth], draw);
  }

  function draw() {
    const { layers, range, theme, selected } = view;
    back.hidden = !opened;
    if (!layers) return [note, plot, key].forEach((part) => fill(part));
    const wanted = (name) => name.toLowerCase().includes(filter.value.toLowerCase()) && (!opened || opened.has(name));
    const rows = pooledRows(
      layers,
      [...layers.names.keys()].filter((row) => wanted(layers.names[row])),
    );
    const colours = palette(layers, theme);
    const x = stepScale(range, plot.clientWidth);
    const height = rows.length > 16 ? 13 : 16;
    const open = (row) => redraw(new Set(row.members.map((member) => layers.names[member])));
    fill(note, firstNote(layers));
    fill(key, legend(layers, colours, rows));
    if (!rows.length) return fill(plot, h("p.muted", "No layer matches."));
    const cursor =
      selected &&
      selected.x >= x.start &&
      selected.x <= x.end &&
      h("div.cursor", { style: `left: ${x.at(selected.x)}px` });
    const names = h(
      "div.names",
      { style: `width: ${GUTTER}px` },
      rows.map((row) => label(layers, row, height, open)),
    );
    const edges = columnEdges(layers.xs, x, view.overview.layers.last > x.end);
    fill(plot, names, grid(layers, rows, x, edges, height, colours), cursor);
  }
  return { element, update };
}

/** Each row has its members, their worst value in each column with the layer that holds it, and its worst layer. */
function pooledRows({ values, xs, measure, first }, shown) {
  const sign = measure === "headroom" ? -1 : 1;
  const size = Math.ceil(shown.length / MOST_ROWS);
  const rows = [];
  for (let start = 0; start < shown.length; start += size) {
    const members = shown.slice(start, start + size);
    const row = { members, values: xs.map(() => NaN), holders: [], worst: members[0] };
    let peak = -Infinity;
    for (const member of members) {
      for (let column = 0; column < xs.length; column++) {
        const value = values[member * xs.length + column];
        if (Number.isNaN(value)) continue;
        if (!(sign * value <= sign * row.values[column])) [row.values[column], row.holders[column]] = [value, member];
        if (Number.isFinite(value) && sign * value > peak) [peak, row.worst] = [sign * value, member];
      }
    }
    if (members.includes(first?.row)) row.worst = first.row;
    rows.push(row);
  }
  return rows;
}

function label({ names, first }, row, height, open) {
  const style = `height: ${height}px; line-height: ${height}px`;
  const mark = row.worst === first?.row ? ".first" : "";
  const name = names[row.worst];
  if (row.members.length === 1) return h(`div${mark}`, { style, title: name }, tail(name, 22));
  const title = `${names[row.members[0]]} to ${names[row.members.at(-1)]}`;
  const more = `+${row.members.length - 1}`;
  return h(
    `button${mark}`,
    { style, title, onclick: () => open(row) },
    tail(name, 21 - more.length),
    " ",
    h("span.muted", more),
  );
}

/**
 * Where each column starts and the last one ends, in pixels. A column lasts until the next. The last one keeps a
 * visible width even at the right edge, since it is often the failure.
 */
function columnEdges(xs, x, goesOn) {
  const width = x.right - x.left;
  const edges = xs.map((step) => x.at(step) - x.left);
  const lastWidth = Math.max(4, xs.length > 1 ? edges.at(-1) - edges.at(-2) : width / 40);
  edges.push(goesOn ? width : Math.min(width, edges.at(-1) + lastWidth));
  for (let column = xs.length - 1; column >= 0; column--) {
    edges[column] = Math.min(edges[column], edges[column + 1] - (column === xs.length - 1 ? 4 : 1));
  }
  return edges;
}

function grid(layers, rows, x, edges, height, { colour }) {
  const [width, ratio] = [x.right - x.left, devicePixelRatio];
  const canvas = h("canvas", {
    width: Math.round(width * ratio),
    height: Math.round(rows.length * height * ratio),
    style: `width: ${width}px; height: ${rows.length * height}px`,
    role: "img",
    "aria-label": `${TITLES[layers.measure]} of each layer over time`,
    onpointermove: (event) => readout(event, layers, rows[Math.floor(event.offsetY / height)], edges),
    onpointerleave: hideTip,
  });
  const context = canvas.getContext("2d");
  const device = (pixel) => Math.round(pixel * ratio);
  rows.forEach((row, index) => {
    row.values.forEach((value, column) => {
      if (Number.isNaN(value)) return;
      const left = device(edges[column]);
      const gap = edges[column + 1] - edges[column] > 12 ? 1 : 0; // so that a wide cell reads as one measurement
      context.fillStyle = colour(value);
      context.fillRect(left, device(index * height), device(edges[column + 1] - gap) - left, device(height - 1));
    });
  });
  return canvas;
}

function readout(event, layers, row, edges) {
  const column = edges.findLastIndex((edge) => edge <= event.offsetX);
  const value = row?.values[column];
  if (value === undefined || Number.isNaN(value)) return hideTip();
  const unit = layers.measure === "headroom" && Number.isFinite(value) ? " bits" : "";
  showTip(event, layers.names[row.holders[column]], [
    [layers.pooled ? "From step" : "Step", whole(layers.steps[column])],
    [TITLES[layers.measure], number(value) + unit],
  ]);
}

function firstNote({ first, measure, names }) {
  const line = measure === "headroom" ? "under 2 bits of headroom" : "over 100 times its median norm";
  if (!first) return h("span.muted", `No layer was measured ${line}.`);
  return [`First ${line}: `, h("code.first", names[first.row]), ` at step ${whole(first.step)}`];
}

function legend({ measure }, { stops, ramp, notFinite }, rows) {
  const size = rows[0]?.members.length;
  return [
    h("span", UNITS[measure], size > 1 && `; a row is the worst of ${plural(size, "layer")}`),
    h(
      "div.ramp",
      h("i", { style: `background: linear-gradient(to right, ${ramp})` }),
      h(
        "div",
        stops.map((stop) => h("span", number(stop))),
      ),
    ),
    h("span", h("i.swatch", { style: `background: ${notFinite}` }), "not finite"),
  ];
}
