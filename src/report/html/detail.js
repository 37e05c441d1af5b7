// The selected function: its figures, callers, callees and source.
/* global report, state, update, watch, isRefiltered, byId, element, percent, seconds, callCount, objectName, printable, meter */
/* exported figure, startDetail */

/**
 * @param {string} title
 * @param {string} value
 * @param {string} [aside]
 */
function figure(title, value, aside = "") {
  return element("div", "", element("dt", "", title), element("dd", "", value, element("small", "", aside)));
}

/**
 * @param {Call} call
 * @param {?number} other the function at the call's other end
 */
function callRow([caller, callee, count, samples, origin], other) {
  /** @type {Record<string, string>} */
  const origins = { tail: "tail call", indirect: "maybe indirect", inferred: "inferred", possible: "possible caller" };
  const calls = count === null ? "" : `${count.toLocaleString("en")} ${count === 1 ? "call" : "calls"}`;
  const name = element("td", "name muted", "outside the library");
  if (other !== null) {
    const link = element("button", "link", report.functions[other].name);
    link.title = report.functions[other].name;
    link.onclick = () => {
      update({ fn: other }, true);
      byId("detail").querySelector("h2")?.focus({ preventScroll: true });
    };
    name.replaceChildren(link);
  }
  // Counts pass no time around a cycle.
  const { cycle } = report.functions[callee];
  const isCircular = caller === callee || (origin !== "sampled" && cycle && cycle === report.functions[caller ?? -1]?.cycle);
  const time = origin === "possible" || isCircular ? element("td", "muted", isCircular ? "recursive" : "?") : meter(samples);
  const how = element("td", "muted", [calls, origins[origin]].filter(Boolean).join(", "));
  time.style.width = "76px";
  how.style.width = calls || origins[origin] ? "28%" : "0";
  return element("tr", "", time, name, how);
}

/**
 * @param {string} title
 * @param {Call[]} calls
 * @param {0 | 1} end which end of a call names the other function
 */
function callList(title, calls, end) {
  if (calls.length === 0) return "";
  const shownAtFirst = 5;
  calls.sort((a, b) => b[3] - a[3] || (b[2] ?? 0) - (a[2] ?? 0));
  /** @param {Call[]} some */
  const table = (some) => element("table", "", ...some.map((call) => callRow(call, call[end])));
  const list = element("div", "", element("h3", "", title), table(calls.slice(0, shownAtFirst)));
  if (calls.length > shownAtFirst) {
    const more = element("details", "", element("summary", "", `${calls.length - shownAtFirst} more`));
    more.addEventListener("toggle", () => more.append(table(calls.slice(shownAtFirst))), { once: true });
    list.append(more);
  }
  return list;
}

/** @param {Listing["files"][number]} file */
function sourceFile(file) {
  const hottest = file.rows.reduce((most, row) => Math.max(most, row.total ?? row.samples), 1);
  /** @type {(samples: number | undefined) => string} */
  const share = (samples) => (samples ? percent(samples) : "");
  /** @type {[title: string, cell: (row: SourceRow) => string, isUsed: boolean][]} */
  const all = [
    ["self", (row) => share(row.samples), true],
    ["total", (row) => share(row.total), file.rows.some((row) => (row.total ?? 0) > row.samples)],
    ["calls", (row) => row.calls?.toLocaleString("en") ?? "", file.rows.some((row) => row.calls)],
    ["line", (row) => String(row.line), true],
  ];
  const columns = all.filter(([, , isUsed]) => isUsed);
  const rows = file.rows.flatMap((source, at) => {
    const weight = source.total ?? source.samples;
    const row = element("tr", weight ? "sampled" : "", ...columns.map(([title, cell]) => element("td", title === "line" ? "muted" : "", cell(source))));
    row.append(element("td", "code", printable(source.text)));
    row.classList.toggle("hottest", weight === hottest);
    row.style.setProperty("--share", `${6 + (34 * weight) / hottest}%`);
    const follows = at === 0 || file.rows[at - 1].line + 1 === source.line;
    return follows ? [row] : [element("tr", "muted", ...columns.map(([title]) => element("td", "", title === "line" ? "⋯" : ""))), row];
  });
  rows.unshift(element("tr", "muted", ...[...columns.map(([title]) => title), ""].map((title) => element("th", "", title))));
  const path = element("p", "muted", printable(file.path));
  return element("div", "", path, element("div", "source", element("table", "", ...rows)));
}

/** @param {number} id */
function drawDetail(id) {
  const row = report.functions[id];
  const figures = element("dl", "", figure("Self", percent(row.self), seconds(row.self)));
  figures.append(figure(`Total, ${report.inclusive}`, percent(row.total), seconds(row.total)));
  if (row.calls !== undefined) figures.append(figure("Calls", callCount(row), row.exact ? "" : "see the notes"));
  if (row.spread) {
    const { min, mean, max, worst } = row.spread;
    figures.append(figure("Per process", `${seconds(min)} to ${seconds(max)}`, `mean ${seconds(mean)}, most in ${printable(worst)}`));
  }
  const where = [objectName(row.object), row.place, row.cycle && `in cycle ${row.cycle}`].filter(Boolean).join(" · ");
  const sources = (row.listing?.files ?? []).map(sourceFile);
  const body = element(
    "div", "detail-body",
    figures,
    ...sources.slice(0, 1),
    element("p", "muted", where),
    callList("Called by", report.calls.filter((call) => call[1] === id), 0),
    callList("Calls", report.calls.filter((call) => call[0] === id && call[4] !== "possible"), 1),
    ...(row.listing?.remarks ?? []).map((remark) => element("p", "muted", printable(remark))),
    ...sources.slice(1),
  );
  const name = element("h2", "", row.name);
  name.tabIndex = -1;
  byId("detail").replaceChildren(element("div", "card-head", name), body);
  for (const source of body.querySelectorAll(".source")) {
    const line = /** @type {?HTMLElement} */ (source.querySelector(".hottest"));
    source.scrollTop = (line?.offsetTop ?? 0) - source.clientHeight / 2;
  }
}

function startDetail() {
  byId("detail").hidden = report.functions.length === 0;
  // Until the reader picks one, the hottest row with code of the program's is the best guess.
  const hottest = Math.max(0, report.functions.findIndex(({ kind }) => kind !== "overhead" && kind !== "unknown"));
  watch((before) => {
    if ((before.fn !== state.fn || isRefiltered(before)) && report.functions.length > 0) drawDetail(state.fn < 0 ? hottest : state.fn);
  });
}
