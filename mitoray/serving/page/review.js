// The review of a slide: one cell after another, each decision saved as it is made.
const QUEUE_SHOWN = 8;
const review = { slide: null, marks: null, tally: null };

function closeReview() {
  // `current` is the cell in hand. `tool` is "add", or the kind of area whose `corners` are being drawn.
  Object.assign(review, { slide: null, marks: null, tally: null, current: null, tool: null, corners: [], isSaving: false });
  Object.assign(review, { skipped: new Set(), pictures: new Map(), rings: [] });
  $("review").hidden = true;
  showTools();
}

async function openReview(slide) {
  const [marks, tally] = await Promise.all([ask(`slides/${slide.id}/cells`), ask(`slides/${slide.id}/review`)]);
  if (slides.shown !== slide) return;
  Object.assign(review, { slide, marks, rings: marks.cells.map((cell) => viewer.ring(cell, "model")) });
  $("estimate").textContent = `The model alone: ${describeScore(marks)}. ${marks.mpp} µm per pixel.`;
  $("review").hidden = false;
  showTally(tally);
  showLayers();
}

async function refreshReview() {
  const { slide } = review, tally = await ask(`slides/${slide.id}/review`);
  if (review.slide === slide && tally.revision > review.tally.revision) showTally(tally);
}

function showTally(tally) {
  review.tally = tally;
  review.decisions = new Map(tally.decisions.map((own) => [own.cell ?? `${own.x} ${own.y}`, own]));
  const { mitotic_score: score, score_range: range, hotspot } = tally;
  $("score").textContent = score === null ? "No score" : `Score ${score}`;
  const open = range && range[0] < range[1] ? `: ${range.join(" to ")} is possible` : "";
  $("verdict").textContent = score === null ? "" : tally.confirmed ? "confirmed" : `not confirmed${open}`;
  const inHotspot = hotspot ? `${plural(hotspot.count, "mitosis", "mitoses")} in the hotspot of ${hotspot.area_mm2} mm². ` : "";
  $("figures").textContent = `${inHotspot}${tally.count} in ${tally.tissue_mm2.toFixed(1)} mm² of tissue: ${tally.atypical_count} atypical, ${tally.undecided_count} undecided.`;
  $("complete-hotspot").disabled = $("show-hotspot").disabled = !hotspot;
  showNotes("slide-notes", tally.notes);
  $("areas").replaceChildren(...tally.areas.map((area) => makeRow(
    `${area.kind === "tumour" ? "Tumour" : "Complete area"}, by ${area.reviewer}`, "click to remove it", false,
    () => confirm("Remove this area?") && save("undo", { area: area.number }),
  )));
  showMarks();
  showQueue();
  showTools();
}

// A cell is a candidate, with its `index`, or one that a person has added.
const findDecision = (cell) => review.decisions.get(cell.index ?? `${cell.x} ${cell.y}`);
const toCell = (index) => ({ ...review.marks.cells[index], index });
const listAdded = () => review.tally.decisions.filter(({ cell }) => cell === null).map(({ x, y }) => ({ x, y }));
const tellKind = (cell) => findDecision(cell)?.verdict ?? (cell.is_counted ? "model" : "doubtful");

function showMarks() {
  const { tally, rings } = review, cells = rings.map((_, index) => toCell(index));
  cells.forEach((cell, index) => {
    const kind = tellKind(cell);
    if (rings[index].kind !== kind) rings[index].setStyle({ ...viewer.ring(cell, kind).options, radius: viewer.ringPx }).kind = kind;
  });
  const counted = [...cells, ...listAdded()].filter((cell) => !["rejected", "doubtful"].includes(tellKind(cell)));
  viewer.show("added", $("show-marks").checked ? listAdded().map((cell) => viewer.ring(cell, tellKind(cell))) : []);
  viewer.show("heat", $("show-heat").checked ? [viewer.heat(counted)] : []);
  viewer.show("outlines", [
    ...(tally.hotspot?.outlines ?? []).map((ring) => viewer.outline([ring], "#00b36b")),
    ...tally.areas.flatMap(({ kind, outlines }) => outlines.map((ring) =>
      viewer.outline([ring], kind === "tumour" ? "#1f6feb" : "#5b3a9e", { dashArray: kind === "tumour" ? null : "8 8" }))),
  ]);
}

function showLayers() {
  review.rings.forEach((ring) => ring.setRadius(viewer.ringPx));
  viewer.show("marks", $("show-marks").checked ? review.rings : []);
  viewer.show("excluded", $("show-excluded").checked ? outlineExclusions(review.marks.exclusions) : []);
  showMarks();
}

// The queue, with what was skipped at its end.
function listQueue() {
  const { queue } = review.tally;
  return [...queue.filter((index) => !review.skipped.has(index)), ...[...review.skipped].filter((index) => queue.includes(index))];
}

function showQueue() {
  const { deciding, queue, confirmed } = review.tally, shown = listQueue().slice(0, QUEUE_SHOWN);
  const title = deciding ? `${plural(deciding, "cell", "cells")} to decide in the hotspot` : "Further cells";
  $("queue-title").textContent = queue.length ? title + (confirmed ? ", which cannot change the score" : "") : "Every cell is decided";
  review.pictures = new Map(shown.map((index) => [index, review.pictures.get(index) ?? makePicture(toCell(index))]));
  review.pictures.forEach((button, index) => button.setAttribute("aria-current", index === review.current?.index));
  $("queue").replaceChildren(...review.pictures.values());
}

function makePicture(cell) {
  const canvas = make("canvas", { width: 160, height: 160 });
  call(`slides/${review.slide.id}/patch?x=${cell.x}&y=${cell.y}`, { priority: "low" })
    .then(async (answer) => canvas.getContext("2d").drawImage(await createImageBitmap(await answer.blob()), 0, 0, 160, 160))
    .catch(() => review.pictures.delete(cell.index)); // the poll tells of a service that is gone
  return make("button", { onclick: () => select(cell) }, canvas, cell.probability.toFixed(2));
}

function describeCurrent() {
  const { current } = review, decision = current && findDecision(current);
  if (!current) return review.tally.queue.length ? "Choose Next, or any ringed cell." : "";
  if (decision) return `${decision.verdict === "mitosis" ? "accepted" : decision.verdict}, by ${decision.reviewer}`;
  const atypical = current.is_atypical ? ", atypical" : "";
  return current.probability ? `The model: ${current.probability.toFixed(2)}${current.is_counted ? atypical : ", not counted"}` : "";
}

function showTools() {
  const { tally, tool, current } = review, isDrawing = Boolean(tool) && tool !== "add";
  $("verdicts").hidden = !tally || isDrawing;
  $("drawing").hidden = !isDrawing;
  for (const id of ["accept", "atypical", "reject"]) $(id).disabled = !current;
  $("finish").disabled = review.corners.length < 3;
  $("add").setAttribute("aria-pressed", tool === "add");
  $("view").classList.toggle("aiming", Boolean(tool));
  const hint = isDrawing ? "Click or tap each corner." : tool ? "Click or tap the mitosis that was missed." : tally && describeCurrent();
  $("hint").textContent = hint;
  $("hint").hidden = !hint;
  const corners = toRing(review.corners), style = { color: "#1f6feb", interactive: false };
  viewer.show("sketch", [L.polyline(corners, style), ...corners.map((corner) => L.circleMarker(corner, { ...style, radius: 3 }))]);
  viewer.show("current", current ? [L.circleMarker(at(current.x, current.y), { ...style, color: "#fff", fill: false, radius: viewer.ringPx + 6 })] : []);
}

function select(cell, isInView = false) {
  Object.assign(review, { current: cell, tool: null, corners: [] });
  if (cell && !isInView) viewer.look(cell.x, cell.y);
  showQueue();
  showTools();
}

function advance() {
  const [index] = listQueue();
  select(index === undefined ? null : toCell(index));
}

function skip() {
  const index = review.current?.index;
  review.skipped.delete(index);
  if (index !== undefined) review.skipped.add(index);
  advance();
}

function takeTool(tool) {
  Object.assign(review, { tool: review.tool === tool ? null : tool, corners: [] });
  showTools();
}

// Saves a step, and returns whether it was saved. One at a time, so that no key decides an unseen cell.
async function save(route, step) {
  const { slide } = review;
  if (review.isSaving) return false;
  review.isSaving = true;
  try {
    const tally = await ask(`slides/${slide.id}/${route}`, { json: { reviewer: readReviewer(), ...step } });
    say("");
    if (review.slide === slide) showTally(tally);
    return review.slide === slide;
  } catch (error) {
    if (error.status === 409) await refreshReview().catch(() => {});
    say(`That was not saved. ${error.message}`);
    return false;
  } finally {
    review.isSaving = false;
  }
}

async function decide(verdict) {
  const { current } = review;
  if (current && (await save("decisions", { x: current.x, y: current.y, verdict, replaces: findDecision(current)?.number }))) advance();
}

// Saves a step, and takes in hand the cell whose decision that has changed.
async function saveAndShow(route, step, isInView) {
  const before = review.tally.decisions;
  if (!(await save(route, step))) return;
  const after = review.tally.decisions, lacks = (others) => (own) => !others.some(({ number }) => number === own.number);
  const changed = [...after.filter(lacks(before)), ...before.filter(lacks(after))].find(({ reviewer }) => reviewer === readReviewer());
  if (changed) select(changed.cell === null ? { x: changed.x, y: changed.y } : toCell(changed.cell), isInView);
}

async function finishArea() {
  if (review.corners.length > 2 && (await save("areas", { kind: review.tool, outlines: [review.corners] }))) takeTool(null);
}

map.on("click", ({ latlng: { lng: x, lat: y } }) => {
  if (!review.tally) return;
  if (review.tool === "add") {
    return viewer.ringPx > 9 ? saveAndShow("decisions", { x, y, verdict: "mitosis" }, true) : viewer.look(x, y);
  }
  if (review.tool) {
    review.corners.push([x, y]);
    return showTools();
  }
  const gap = (cell) => Math.hypot(cell.x - x, cell.y - y) * 2 ** map.getZoom();
  const near = [...review.rings.map((_, index) => toCell(index)), ...listAdded()].filter((cell) => gap(cell) < viewer.ringPx + 10);
  if (near.length) select(near.sort((one, other) => gap(one) - gap(other))[0], viewer.ringPx > 9);
});

// Each browser has a name of its own until one is typed, so that "undo" takes back only its steps.
function readReviewer() {
  $("reviewer").value = $("reviewer").value.trim() || localStorage.reviewer || `Reviewer ${Math.random().toString(36).slice(2, 6)}`;
  return (localStorage.reviewer = $("reviewer").value);
}

const exportAs = (route, extension) => () => attempt(async () => {
  const { id, name } = review.slide;
  download(name, extension, await (await call(`slides/${id}/${route}`)).blob());
});

const ACTIONS = {
  accept: () => decide("mitosis"),
  atypical: () => decide("atypical"),
  reject: () => decide("rejected"),
  next: skip,
  add: () => takeTool("add"),
  undo: () => saveAndShow("undo", {}, false),
  finish: finishArea,
  abandon: () => takeTool(null),
  "draw-tumour": () => takeTool("tumour"),
  "draw-complete": () => takeTool("complete"),
  "complete-hotspot": () => save("areas", { kind: "complete", outlines: review.tally.hotspot.outlines }),
  "show-hotspot": () => map.fitBounds(review.tally.hotspot.outlines.flatMap(toRing), { padding: [30, 30] }),
  "to-qupath": exportAs("geojson", ".reviewed.geojson"),
  report: exportAs("report", ".report.html"),
};
const KEYS = { a: "accept", t: "atypical", r: "reject", n: "next", m: "add", u: "undo", enter: "finish", escape: "abandon" };
for (const [id, action] of Object.entries(ACTIONS)) $(id).onclick = action;
for (const id of ["show-marks", "show-heat", "show-excluded"]) $(id).onchange = showLayers;
$("reviewer").onchange = readReviewer;

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), isCommand = event.ctrlKey || event.metaKey || event.altKey;
  const id = isCommand ? key === "z" && !event.shiftKey && "undo" : KEYS[key];
  const isTyping = event.target.matches("input:not([type=checkbox])");
  if (!id || isTyping || event.repeat || !review.tally || (id !== "abandon" && $(id).closest("[hidden]"))) return;
  event.preventDefault();
  ACTIONS[id]();
});
