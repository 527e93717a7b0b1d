// The page's state, and the requests that keep it current. `changed` is called with a view of it after each change.

import { currentLink, go, onLinkChange } from "./link.js";
import { gravest } from "./marks.js";

const FOR_RUN = {
  overview: null,
  text: null,
  selectedId: null,
  zoom: null,
  zoomedCurves: null,
  measure: null,
  layers: null,
  incident: null,
  samples: null,
};

export function createStore(changed) {
  const state = { runs: null, run: null, error: null, ...FOR_RUN };
  let loading = 0;

  async function request(route, query = {}) {
    const response = await fetch(`${route}?${new URLSearchParams(query)}`);
    if (!response.ok) throw new Error(`${route}: ${response.status} ${response.statusText}`);
    return response.text();
  }
  const json = async (route, query) => JSON.parse(await request(route, query));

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

  async function loadAll() {
    state.runs = await json("sweep");
    if (state.run === null) Object.assign(state, { run: onlyRun() });
    await loadRun();
  }

  /** A single run needs no overview. */
  const onlyRun = () => (state.runs?.length === 1 && state.runs[0].has_data ? state.runs[0].run : null);
  const isKnown = (name) => state.runs?.some(({ run, has_data: hasData }) => run === name && hasData);

  async function loadRun() {
    const { run } = state;
    if (!isKnown(run)) return void Object.assign(state, FOR_RUN, { selectedId: state.selectedId });
    const text = await request("overview", { run });
    if (run !== state.run) return;
    if (text !== state.text) {
      const overview = JSON.parse(text);
      Object.assign(state, { text, overview });
      if (!overview.layers.measures.includes(state.measure)) state.measure = firstMeasure(overview);
    }
    await loadParts();
  }

  function loadParts() {
    if (state.overview && !selected()) state.selectedId = mostUrgent(state.overview)?.id;
    return Promise.all([loadIncident(), loadLayers(), loadCurves(), loadSamples()]);
  }

  async function loadIncident() {
    const { run, selectedId: id } = state;
    if (!selected()?.group || state.incident?.id === id) return;
    const incident = await json("incident", { run, id });
    if (run === state.run && id === state.selectedId) state.incident = { ...incident, id };
  }

  /** Keeps `state[name]` at what `load` gives for the present `inputs`, or at null while it is not wanted. */
  async function follow(name, isWanted, inputs, load) {
    const wanted = () => JSON.stringify([state.run, ...inputs()]);
    const key = wanted();
    if (!isWanted) state[name] = null;
    if (!isWanted || state[name]?.key === key) return;
    const loaded = await load();
    if (key === wanted()) state[name] = { ...loaded, key };
  }

  const inView = () => ({ run: state.run, ...(state.zoom && { start: state.zoom[0], end: state.zoom[1] }) });

  function loadLayers() {
    const inputs = () => [state.measure, state.zoom, state.overview?.layers.revision];
    return follow("layers", state.measure !== null, inputs, async () => {
      const layers = await json("layers", { ...inView(), measure: state.measure });
      return { ...layers, values: floats(layers.values) };
    });
  }

  function loadCurves() {
    const inputs = () => [state.zoom, state.overview?.written];
    return follow("zoomedCurves", state.zoom !== null, inputs, async () => ({ all: await json("curves", inView()) }));
  }

  function loadSamples() {
    const inputs = () => [state.overview?.samples_revision];
    return follow("samples", state.overview?.samples_revision, inputs, () => json("samples", { run: state.run }));
  }

  function selected() {
    const records = state.overview ? [...state.overview.incidents, ...state.overview.findings] : [];
    return records.find(({ id }) => id === state.selectedId);
  }

  function publish() {
    const whole = state.overview && extent(state.overview);
    changed({
      ...state,
      selected: selected(),
      curves: state.zoomedCurves?.all ?? state.overview?.curves,
      whole,
      range: state.zoom ?? whole,
      isMissing: state.runs !== null && state.run !== null && !isKnown(state.run),
      busy: loading > 0,
    });
  }

  const change = (changes, load) => busy(Object.assign(state, changes) && load);

  function show({ run, record }) {
    run ??= onlyRun();
    if (run !== state.run) return change({ ...FOR_RUN, run, selectedId: record }, loadRun);
    return record === state.selectedId ? undefined : change({ selectedId: record }, loadParts);
  }

  let followed = null; // the link that was shown last, so that our own change of the address is not acted on twice
  function open(link) {
    const key = JSON.stringify([link.run, link.record]);
    if (key === followed) return undefined;
    followed = key;
    return show(link);
  }
  const navigate = (link) => (go(link), open(link));

  return {
    publish,
    start() {
      const link = currentLink();
      followed = JSON.stringify([link.run, link.record]);
      onLinkChange(open);
      return change({ run: link.run, selectedId: link.record }, loadAll);
    },
    refresh: () => guarded(loadAll).then(publish),
    chooseRun: (run) => navigate({ run, record: null }),
    select: ({ id }) => navigate({ run: state.run, record: id }),
    chooseMeasure: (measure) => change({ measure }, loadLayers),
    zoom: (zoom) => change({ zoom }, loadParts),
  };
}

/** What to open first: what the verdict rests on, else the diagnosis of the gravest incident, else a warning. */
function mostUrgent({ incidents, findings, verdict }) {
  const stop = incidents.findLast(({ action }) => action === "stop");
  const decisive = {
    stopped: stop && { id: stop.group }, // the verdict gives the reason, and a repeat has no diagnosis of its own
    regressed: findings.findLast(({ code }) => code === "regression"),
    unhandled: incidents.find(({ action }) => action === "report"),
    masked: verdict.masked && incidents.find(({ cause }) => cause === verdict.masked.cause),
  };
  if (decisive[verdict.level]) return decisive[verdict.level];
  return incidents.length ? { id: gravest(incidents).group } : findings.find(({ severity }) => severity === "warning");
}

/** The heat map that says the most about this run. Headroom is flat unless float16 is in play. */
function firstMeasure({ layers: { measures }, findings, verdict, scalars }) {
  const codes = new Set([...findings.map(({ code }) => code), ...verdict.causes.map(([cause]) => cause)]);
  const isTight = codes.has("low-headroom") || codes.has("precision-overflow") || "loss_scale" in scalars;
  const telling = [codes.has("attention-growth") && "attention", isTight && "headroom", "gradient"];
  return telling.find((measure) => measures.includes(measure)) ?? measures[0] ?? null;
}

function extent({ curves, incidents, findings, layers, restarts }) {
  const steps = [
    ...curves.flatMap(({ points }) => [points[0][0], points.at(-1)[0]]),
    ...[...incidents, ...findings].flatMap(({ step, at }) => [step, at]),
    ...restarts.map(({ step }) => step),
    ...(layers.last === null ? [] : [layers.first, layers.last + 1]), // the last column needs room
  ];
  const start = steps.reduce((a, b) => Math.min(a, b), steps[0] ?? 0);
  const end = steps.reduce((a, b) => Math.max(a, b), start + 1);
  return [start < end / 20 ? 0 : start, end];
}

function floats(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Float32Array(bytes.buffer);
}
