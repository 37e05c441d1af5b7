// The report's data, the state that all views share, and small helpers.
/* exported report, state, update, watch, isRefiltered, readUrl, byId, element, percent, seconds, callCount, matches, objectName, objectShares, paint, printable */
"use strict";

/**
 * @typedef {{line: number, samples: number, total?: number, calls?: number, text: string}} SourceRow
 * @typedef {{files: {path: string, rows: SourceRow[]}[], remarks: string[]}} Listing
 * @typedef {{min: number, mean: number, max: number, worst: string}} Spread
 * @typedef {object} Row
 * @property {string} name
 * @property {string} kind
 * @property {number} self
 * @property {number} total
 * @property {boolean} exact
 * @property {number} [object]
 * @property {number} [waiting]
 * @property {number} [calls]
 * @property {string} [doubt]
 * @property {number} [cycle]
 * @property {string} [place]
 * @property {Spread} [spread]
 * @property {Listing} [listing]
 * @typedef {[caller: ?number, callee: number, count: ?number, samples: number, origin: string]} Call
 * @typedef {[what: number | string, depth: number, offset: number, samples: number]} Flame
 * @typedef {{id: number, label: string, x: number, y: number, width: number, height: number}} PictureNode
 * @typedef {{caller: number, callee: number, kind: string, count: ?number, percent: number, path: string, reversed: boolean}} PictureEdge
 * @typedef {{nodes: PictureNode[], edges: PictureEdge[], remark: ?string}} Picture
 * @typedef {[box: number, thread: number, bucket: number, samples: number]} Moment
 * @typedef {{threads: string[], bucketSeconds: number, moments: Moment[]}} Timeline
 * @typedef {object} ReportData
 * @property {string} source
 * @property {string} inclusive
 * @property {string} howKnown
 * @property {?string} omission
 * @property {number} secondsPerSample In `unit`, if there is one.
 * @property {string} [unit] Given where the values are not time.
 * @property {string} [event]
 * @property {number} [recordedSamples] Given where the recorder's samples differ in weight.
 * @property {number} decimals
 * @property {number} totalSamples
 * @property {number} shownSamples
 * @property {?number} cpuSeconds
 * @property {string[]} objects
 * @property {[number, number][]} [objectShares] Given where the rows do not add up to them.
 * @property {{kind: string, message: string}[]} notes
 * @property {Row[]} functions
 * @property {Call[]} calls
 * @property {Flame[]} flame
 * @property {Picture} graph
 * @property {string} [ranks]
 * @property {Timeline} [timeline] Given where the stacks are real.
 */

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @type {ReportData} */
const report = JSON.parse(byId("data").textContent ?? "");

/**
 * `fn` is the selected function, and `zoom` the flame box that fills the width. The last five select
 * samples, with `from` and `to` as the first and last time bucket. -1 is none.
 */
const defaults = {
  fn: -1, zoom: -1, search: "", sort: "self", order: "down", view: "flame",
  library: -1, thread: -1, activity: -1, from: -1, to: -1,
};
/** @typedef {typeof defaults} State */
const state = { ...defaults };
/** @type {((before: Partial<State>) => void)[]} */
const watchers = [];

/**
 * Calls `draw` now and after every change, with the state before it.
 * @param {(before: Partial<State>) => void} draw
 */
function watch(draw) {
  watchers.push(draw);
  draw({});
}

/**
 * Changes the state and keeps it in the URL, so that a link shows the same view.
 * @param {Partial<State>} changes
 * @param {boolean} [isStep] Whether Back should undo it.
 */
function update(changes, isStep = false) {
  const before = { ...state };
  Object.assign(state, changes);
  const changed = Object.entries(state).filter(([key, value]) => value !== defaults[/** @type {keyof State} */ (key)]);
  const query = new URLSearchParams(changed.map(([key, value]) => [key, String(value)]));
  const isNew = isStep && JSON.stringify(before) !== JSON.stringify(state);
  history[isNew ? "pushState" : "replaceState"](null, "", `#${query}`);
  watchers.forEach((draw) => draw(before));
}

/**
 * Whether the samples that are selected differ from `before`.
 * @param {Partial<State>} before
 */
function isRefiltered(before) {
  return /** @type {const} */ (["library", "thread", "activity", "from", "to"]).some((key) => before[key] !== state[key]);
}

/** @returns {State} */
function readUrl() {
  const query = new URLSearchParams(location.hash.slice(1));
  /** @type {(key: string, list: unknown[]) => number} */
  const indexInto = (key, list) => {
    const index = Number(query.get(key) ?? -1);
    return index in list ? index : -1;
  };
  return {
    fn: indexInto("fn", report.functions),
    zoom: indexInto("zoom", report.flame),
    search: query.get("search") ?? defaults.search,
    sort: query.get("sort") ?? defaults.sort,
    order: query.get("order") ?? defaults.order,
    view: ["graph", "tree"].find((view) => view === query.get("view")) ?? defaults.view,
    library: indexInto("library", report.objects),
    thread: indexInto("thread", report.timeline?.threads ?? []),
    activity: indexInto("activity", ["running", "waiting"]),
    from: Math.floor(Number(query.get("from") ?? -1)) || 0,
    to: Math.floor(Number(query.get("to") ?? -1)) || 0,
  };
}

/**
 * Strings become text nodes, never markup.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/**
 * Source text with the characters that could hide or reorder it made visible.
 * @param {string} text
 */
function printable(text) {
  return text.replace(/[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu, "\ufffd");
}

/** @param {number} samples */
function percent(samples) {
  return `${((100 * samples) / (report.totalSamples || 1)).toFixed(1)}%`;
}

/** @param {number} samples */
function seconds(samples) {
  return `${(samples * report.secondsPerSample).toFixed(report.decimals)}${report.unit ? "" : " s"}`;
}

/**
 * A count that was not taken is blank, and a doubtful one is marked.
 * @param {Row} row
 */
function callCount(row) {
  if (row.calls === undefined) return "";
  const count = row.calls.toLocaleString("en");
  if (row.doubt) return `${count}${row.doubt === "lower-bound" ? "+" : "*"}`;
  return row.exact ? count : `${count}?`;
}

/** @param {number | undefined} object */
function objectName(object) {
  return object === undefined ? "" : report.objects[object].replace(/.*\//, "");
}

/** @param {Row} row */
function matches(row) {
  return row.name.toLowerCase().includes(state.search.toLowerCase());
}

/** The objects that have rows, each with its samples, hottest first. */
const objectShares = (() => {
  /** @type {Map<number | undefined, number>} */
  const shares = new Map();
  report.functions.forEach((row) => shares.set(row.object, (shares.get(row.object) ?? 0) + row.self));
  return [...(report.objectShares ?? shares)].sort((a, b) => b[1] - a[1]);
})();

/**
 * Gives `target` the colour of an object. Code of no object, and of the coldest, is grey.
 * @param {HTMLElement} target
 * @param {number | undefined} object
 */
function paint(target, object) {
  const rank = object === undefined ? -1 : objectShares.findIndex(([known]) => known === object);
  const hue = [55, 190, 305, 95, 5, 145, 235][rank];
  target.style.setProperty("--hue", String(hue ?? 260));
  if (hue === undefined) target.style.setProperty("--chroma", "0.015");
  return target;
}
