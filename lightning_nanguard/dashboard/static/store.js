// The page's state, and the requests that keep it current. `changed` is called with a view of it after each change.

import { gravest } from "./marks.js";

export function createStore(changed) {
  const state = { runs: null, verdicts: new Map(), run: null, error: null };
  const forRun = {
    overview: null,
    text: null,
    selectedId: null,
    zoom: null,
    measure: null,
    layers: null,
    incident: null,
  };
  Object.assign(state, forRun);
  let loading = 0;

  async function request(route, query = {}) {
    const response = await fetch(`${route}?${new URLSearchParams(query)}`);
    if (!response.ok) throw new Error(`${route}: ${response.status} ${response.statusText}`);
    return response.text();
  }

  /** Run a load that the user waits for. The page is busy until the last of them is drawn. */
  async function busy(load) {
    loading++;
    publish();
    await guarded(load);
    loading--;
    publish();
  }

  async function guarded(load) {
    try {
      await load();
      state.error = null;
    } catch (error) {
      state.error = error.message;
    }
  }

  async function loadRuns() {
    state.runs = JSON.parse(await request("runs"));
    if (!state.runs.includes(state.run)) Object.assign(state, forRun, { run: state.runs[0] ?? null });
    await loadRun();
  }

  async function loadRun() {
    const { run } = state;
    if (run === null) return;
    const text = await request("overview", { run });
    if (run !== state.run) return;
    if (text !== state.text) {
      const overview = JSON.parse(text);
      Object.assign(state, { text, overview });
      if (!overview.layers.measures.includes(state.measure)) state.measure = overview.layers.measures[0] ?? null;
      if (!selected()) state.selectedId = mostUrgent(overview)?.id;
    }
    await Promise.all([loadIncident(), loadLayers()]);
  }

  async function loadIncident() {
    const { run, selectedId: id } = state;
    if (!selected()?.group || state.incident?.id === id) return;
    const incident = JSON.parse(await request("incident", { run, id }));
    if (run === state.run && id === state.selectedId) state.incident = { ...incident, id };
  }

  async function loadLayers() {
    const wanted = () => JSON.stringify([state.run, state.measure, state.zoom, state.overview?.layers.revision]);
    const key = wanted();
    if (state.measure === null) state.layers = null;
    if (state.measure === null || state.layers?.key === key) return;
    const bounds = state.zoom && { start: state.zoom[0], end: state.zoom[1] };
    const layers = JSON.parse(await request("layers", { run: state.run, measure: state.measure, ...bounds }));
    if (key === wanted()) state.layers = { ...layers, key, values: floats(layers.values) };
  }

  async function loadVerdicts() {
    if (state.runs?.length > 1)
      state.verdicts = new Map(JSON.parse(await request("verdicts")).map((item) => [item.run, item]));
  }

  function selected() {
    const records = state.overview ? [...state.overview.incidents, ...state.overview.findings] : [];
    return records.find(({ id }) => id === state.selectedId);
  }

  function publish() {
    const range = state.zoom ?? (state.overview && extent(state.overview));
    changed({ ...state, selected: selected(), range, zoomed: state.zoom !== null, busy: loading > 0 });
  }

  const change = (changes, load) => busy(Object.assign(state, changes) && load);
  return {
    publish,
    async start() {
      await busy(loadRuns);
      if (!state.error) await guarded(loadVerdicts).then(publish);
    },
    refresh: () => guarded(() => loadRuns().then(loadVerdicts)).then(publish),
    chooseRun: (run) => change({ ...forRun, run }, loadRun),
    chooseMeasure: (measure) => change({ measure }, loadLayers),
    select: ({ id }) => change({ selectedId: id }, loadIncident),
    zoom: (zoom) => change({ zoom }, loadLayers),
  };
}

/** What to open first: the incident that stopped the run, else the diagnosis of the gravest, else a warning. */
function mostUrgent({ incidents, findings, verdict }) {
  if (!incidents.length) return findings.find(({ severity }) => severity === "warning");
  const stop = verdict.level === "stopped" && incidents.findLast(({ action }) => action === "stop");
  return stop || { id: gravest(incidents).group };
}

function extent({ scalars, incidents, findings, layers }) {
  const steps = [
    ...Object.values(scalars).flatMap((points) => points.map(([step]) => step)),
    ...[...incidents, ...findings].map(({ x }) => x),
    ...[layers.first, layers.last].filter((step) => step !== null),
  ];
  const start = steps.reduce((a, b) => Math.min(a, b), steps[0] ?? 0);
  return [start, steps.reduce((a, b) => Math.max(a, b), start + 1)];
}

function floats(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Float32Array(bytes.buffer);
}
