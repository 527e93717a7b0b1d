// The entry point: TensorBoard loads this module in an iframe and calls `render`.

import { createDetail } from "./detail.js";
import { fill, h, hideTip, keepingFocus, whenChanged } from "./dom.js";
import { createEmpty } from "./empty.js";
import { createHeatmap } from "./heatmap.js";
import { createFindingList, createIncidentList } from "./lists.js";
import { createSamples } from "./samples.js";
import { createStore } from "./store.js";
import { createSweep } from "./sweep.js";
import { createTimeline } from "./timeline.js";
import { createVerdict } from "./verdict.js";

const POLL_MS = 3000;

export async function render() {
  let pressed = false; // an update in the middle of a click or a drag would replace what is under the pointer
  const store = createStore((view) => main.isConnected && !pressed && keepingFocus(() => draw(view)));
  const actions = { ...store, select };
  const [sweep, verdict, timeline, heatmap, samples, findings, incidents, detail] = [
    createSweep,
    createVerdict,
    createTimeline,
    createHeatmap,
    createSamples,
    createFindingList,
    createIncidentList,
    createDetail,
  ].map((create) => create(actions));
  const [empty, trouble] = [createEmpty(), h("p.trouble", { role: "status" })];
  const charts = h("div.column", timeline.element, heatmap.element, samples.element, findings.element);
  const records = h("div.column", incidents.element, detail.element);
  const columns = h("div.columns", charts, records);
  const main = h("main", { "aria-busy": true }, trouble, empty, sweep.element, verdict.element, columns);
  const timelineChanged = whenChanged();

  function draw(view) {
    main.setAttribute("aria-busy", view.busy);
    fill(trouble, view.error && `Could not load from TensorBoard (${view.error}). Trying again.`);
    empty.hidden = view.run !== null || view.runs === null || view.runs.some((run) => run.has_data);
    sweep.element.hidden = view.run !== null || !view.runs?.length;
    if (!sweep.element.hidden) sweep.update(view);
    verdict.element.hidden = view.run === null;
    columns.hidden = !view.overview;
    if (view.run !== null) verdict.update(view);
    if (!view.overview) return;
    records.hidden = !view.selected; // first, since it decides how wide the charts are
    const themed = { ...view, theme: document.documentElement.dataset.theme };
    for (const part of [incidents, detail, findings, samples, heatmap]) part.update(themed);
    timelineChanged([view.text, view.zoom, view.zoomedCurves?.key, view.selectedId, charts.clientWidth], () => {
      hideTip();
      timeline.update(view);
    });
  }

  async function select(record) {
    await store.select(record);
    const { top } = detail.element.getBoundingClientRect();
    if (top > innerHeight - 120 || top < -40) detail.element.scrollIntoView({ block: "start", behavior: "smooth" });
  }

  async function poll() {
    // A tab of TensorBoard that is not showing has no width.
    if (!document.hidden && main.clientWidth) await store.refresh();
    setTimeout(poll, POLL_MS);
  }

  function release() {
    if (pressed) setTimeout(store.publish);
    pressed = false;
  }

  for (const part of [columns, sweep.element]) {
    part.addEventListener("pointerdown", (event) => (pressed = event.button === 0));
  }
  for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, release);
  document.documentElement.lang = "en";
  const started = store.start(); // beside the styles, since each round trip queues behind TensorBoard's own work
  await Promise.all(["page.css", "charts.css", "records.css", "tables.css"].map(loadStyle));
  document.body.append(main);
  followTheme(() => store.publish());
  new ResizeObserver(() => requestAnimationFrame(store.publish)).observe(charts);
  store.publish();
  await started;
  setTimeout(poll, POLL_MS);
}

function loadStyle(name) {
  const href = new URL(name, import.meta.url);
  return new Promise((done) =>
    document.head.append(h("link", { rel: "stylesheet", href, onload: done, onerror: done })),
  );
}

/** TensorBoard marks its dark theme on its own body, outside this frame. Opened alone, the page follows the system. */
function followTheme(changed) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const host = frameElement?.ownerDocument.body;
  function apply() {
    const dark = host ? host.classList.contains("dark-mode") : system.matches;
    document.documentElement.dataset.theme = dark ? "dark" : "light";
  }
  apply();
  if (host) new MutationObserver(() => (apply(), changed())).observe(host, { attributeFilter: ["class"] });
  else system.addEventListener("change", () => (apply(), changed()));
}
