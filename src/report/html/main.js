// The page's head, its controls, and the start of each view.
/* global report, state, update, watch, readUrl, byId, element, percent, seconds, objectName, objectShares, paint */
/* global figure, flameHint, graphHint, startTable, startDetail, startFlame, startGraph, startFilters, startTree */

function drawSummary() {
  const isPeriodic = !report.unit && !report.recordedSamples;
  const rate = isPeriodic ? `at ${Math.round(1 / report.secondsPerSample).toLocaleString("en")} Hz` : "";
  const ofCpu = report.cpuSeconds === null ? "" : `of ${report.cpuSeconds.toFixed(2)} s CPU`;
  byId("summary").append(
    figure(report.event ?? "Sampled time", seconds(report.totalSamples), report.unit ?? ofCpu),
    figure("Samples", (report.recordedSamples ?? report.totalSamples).toLocaleString("en"), rate),
    figure("Recorded as", report.source, report.objects.length === 1 ? `of ${objectName(0)}` : ""),
    figure(report.unit ? "Totals" : "Total times", report.inclusive, report.inclusive === "measured" ? "from stacks" : "from call counts"),
  );
  byId("ranks").textContent = report.ranks ?? "";
  byId("ranks").hidden = !report.ranks;
  const notes = report.omission ? [{ kind: "narrowed", message: report.omission }, ...report.notes] : report.notes;
  byId("notes").append(...notes.map(({ kind, message }) => element("li", "", element("b", "", kind), message)));
}

function drawObjects() {
  if (objectShares.length < 2) return;
  const sampled = objectShares.filter(([, samples]) => samples > report.totalSamples / 2000);
  const parts = sampled.map(([object, samples]) => {
    const part = paint(element("span", ""), object);
    part.style.flexGrow = String(samples);
    part.title = `${objectName(object)} ${percent(samples)}`;
    return part;
  });
  const keys = sampled.slice(0, 7).map(([object, samples]) =>
    element("span", "key", paint(element("span", "swatch"), object), objectName(object), element("small", "", percent(samples))));
  byId("objects").append(element("div", "shares", ...parts), ...keys);
}

function startControls() {
  const search = /** @type {HTMLInputElement} */ (byId("search"));
  search.oninput = () => update({ search: search.value });
  search.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== "ArrowDown") return;
    event.preventDefault();
    byId("table-scroll").focus();
    byId("table-scroll").dispatchEvent(new KeyboardEvent("keydown", { key: "Home" }));
  };
  byId("theme").onclick = () => {
    const root = document.documentElement;
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = isDark ? "light" : "dark";
  };
  document.onkeydown = (event) => {
    if (event.key === "/" && event.target !== search) {
      event.preventDefault();
      search.select();
      search.focus();
    } else if (event.key === "Escape") {
      update(state.search ? { search: "" } : { zoom: -1 });
    }
  };
  window.onhashchange = () => update(readUrl());
  const views = ["flame", "tree", "graph"];
  views.forEach((view) => byId(`show-${view}`).addEventListener("click", () => update({ view })));
  watch(() => {
    if (search.value !== state.search) search.value = state.search;
    for (const view of views) {
      byId(view).hidden = byId(`${view}-tools`).hidden = view !== state.view;
      byId(`show-${view}`).ariaPressed = String(view === state.view);
    }
    const hint = state.view === "flame" ? flameHint : graphHint;
    byId("picture-hint").textContent = state.view === "tree" ? report.howKnown : hint();
  });
}

Object.assign(state, readUrl());
drawSummary();
drawObjects();
startFilters();
startControls();
startTable();
startDetail();
startFlame();
startTree();
startGraph();
