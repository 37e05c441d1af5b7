// The flame graph, with callers on top. `report.flame` lists each box before those it calls.
/* global report, state, update, watch, isRefiltered, byId, element, percent, seconds, matches, paint */
/* exported flameHint, startFlame */

/** @param {Flame} flame */
function flameRow([what]) {
  return typeof what === "number" ? report.functions[what] : undefined;
}

function flameHint() {
  if (!state.search) return `${report.howKnown} Click a box to zoom.`;
  let samples = 0;
  let counted = 0;
  for (const flame of report.flame) {
    const row = flameRow(flame);
    // A match inside another adds no time.
    if (row && flame[2] >= counted && matches(row)) {
      samples += flame[3];
      counted = flame[2] + flame[3];
    }
  }
  return `Matches and what they call: ${percent(samples)}, ${seconds(samples)} (${report.inclusive}).`;
}

function startFlame() {
  const rowHeight = 20;
  const view = byId("flame");
  /** The boxes on screen, by their place in `report.flame`. @type {Map<number, HTMLElement>} */
  const drawn = new Map();
  let cursor = 0;

  /** @param {number} index */
  function choose(index) {
    const [what] = report.flame[index];
    cursor = index;
    update({ zoom: index, fn: typeof what === "number" ? what : state.fn }, true);
  }

  function draw() {
    /** @type {Flame} */
    const [, zoomDepth, left, width] = report.flame[state.zoom] ?? ["", 0, 0, report.shownSamples];
    const narrowest = width / Math.max(view.clientWidth, 300);
    const boxes = element("div", "flames");
    let rows = 0;
    drawn.clear();
    report.flame.forEach((flame, index) => {
      const [what, depth, offset, samples] = flame;
      const [start, end] = [Math.max(offset, left), Math.min(offset + samples, left + width)];
      if (end <= start || end - start < narrowest) return;
      const row = flameRow(flame);
      const name = row?.name ?? String(what);
      const box = paint(element("div", "flame", end - start > 24 * narrowest ? name : ""), row?.object);
      box.classList.toggle("outer", depth < zoomDepth);
      box.style.left = `${(100 * (start - left)) / width}%`;
      box.style.width = `${(100 * (end - start)) / width}%`;
      box.style.top = `${depth * rowHeight}px`;
      box.style.setProperty("--shade", `${((name.length * 7 + name.charCodeAt(name.length - 1)) % 7) - 3}%`);
      box.title = `${name}\n${percent(samples)}, ${seconds(samples)}`;
      box.onclick = () => choose(index);
      drawn.set(index, box);
      boxes.append(box);
      rows = Math.max(rows, depth + 1);
    });
    boxes.style.height = `${rows * rowHeight}px`;
    view.replaceChildren(rows ? boxes : element("p", "muted", "There are no samples to draw."));
    view.scrollTop = (Math.max(zoomDepth, trunkDepth(width)) - 2.5) * rowHeight;
    if (!drawn.has(cursor)) cursor = Math.max(0, state.zoom);
  }

  /**
   * How deep one box still holds nearly all the time: start-up code, which can scroll out of view.
   * @param {number} width
   */
  function trunkDepth(width) {
    return [...drawn.keys()].reduce((deepest, index) => {
      const [, depth, , samples] = report.flame[index];
      return samples >= 0.9 * width ? Math.max(deepest, depth) : deepest;
    }, 0);
  }

  function mark() {
    for (const [index, box] of drawn) {
      const row = flameRow(report.flame[index]);
      box.classList.toggle("selected", report.flame[index][0] === state.fn);
      box.classList.toggle("unmatched", state.search !== "" && !(row && matches(row)));
      box.classList.toggle("cursor", index === cursor);
    }
  }

  /** @param {string} key */
  function neighbour(key) {
    const [, depth, offset, samples] = report.flame[cursor];
    /** @param {number} wanted */
    const level = (wanted) => [...drawn.keys()].filter((index) => report.flame[index][1] === wanted);
    if (key === "ArrowLeft") return level(depth).findLast((index) => index < cursor);
    if (key === "ArrowRight") return level(depth).find((index) => index > cursor);
    if (key === "ArrowUp") return level(depth - 1).findLast((index) => index < cursor);
    return level(depth + 1).find((index) => index > cursor && report.flame[index][2] < offset + samples);
  }

  view.onkeydown = (event) => {
    if (!drawn.has(cursor)) cursor = drawn.keys().next().value ?? -1;
    if (cursor < 0) return;
    if (event.key === "Enter" || event.key === " ") {
      choose(cursor);
    } else if (event.key.startsWith("Arrow")) {
      cursor = neighbour(event.key) ?? cursor;
      const [what] = report.flame[cursor];
      update(typeof what === "number" ? { fn: what } : {});
      drawn.get(cursor)?.scrollIntoView({ block: "nearest" });
    } else {
      return;
    }
    event.preventDefault();
  };
  byId("flame-reset").onclick = () => update({ zoom: -1 }, true);
  watch((before) => {
    if (before.zoom !== state.zoom || before.view !== state.view || isRefiltered(before)) draw();
    byId("flame-reset").toggleAttribute("disabled", state.zoom < 0);
    mark();
  });
}
