"use strict";
const $ = (id) => document.getElementById(id);
const view = $("view");
const RING_UM = 11, TILE_UM = 32, MOST_TILES = 150;
// `shown` is the image with its answer; the camera maps its pixels to the canvas.
let file = null, shown = null, threshold = 0.5, latest = 0;
const camera = { x: 0, y: 0, scale: 1 };

function say(text) {
  $("message").textContent = text;
  $("message").hidden = !text;
}

async function call(path, fields) {
  const token = $("token").value.trim();
  const options = { headers: token ? { Authorization: `Bearer ${token}` } : {} };
  if (fields) {
    Object.assign(options, { method: "POST", body: new FormData() });
    for (const [name, value] of Object.entries(fields)) if (value) options.body.append(name, value);
  }
  const answer = await fetch(path, options);
  if (answer.ok) return answer;
  if (answer.status === 401) {
    $("token-field").hidden = false;
    throw new Error("Enter the service's token above.");
  }
  const refusal = await answer.json().catch(() => ({}));
  throw new Error(refusal.detail || `The service answered ${answer.status}.`);
}

async function describe() {
  const info = await (await call("v1/model")).json();
  $("model").textContent = `model ${info.model}${info.synthetic ? ", trained on synthetic tissue" : ""}`;
  return info;
}

async function picture(fields) {
  try {
    const bitmap = await createImageBitmap(fields.file);
    return { bitmap, width: bitmap.width, height: bitmap.height };
  } catch {  // browsers cannot decode TIFF
    const answer = await call("v1/preview", fields);
    const [width, height] = answer.headers.get("Image-Size").split(" ").map(Number);
    return { bitmap: await createImageBitmap(await answer.blob()), width, height };
  }
}

async function analyse() {
  const turn = ++latest;
  try {
    const info = await describe();
    if (!file) return say("");
    shown = null;
    refresh();
    say(`Searching ${file.name} …`);
    const fields = { file, mpp: $("mpp").value.trim().replace(",", ".") };
    const lowest = Math.min($("threshold").min, info.threshold);
    const result = await (await call("v1/detect", { ...fields, threshold: lowest })).json();
    const image = await picture(fields);
    if (turn !== latest) return;
    shown = { ...image, result, name: fields.file.name, stored: info.threshold };
    threshold = info.threshold;
    say(result.notes.join(" "));
    refresh();
    fit();
  } catch (error) {
    if (turn === latest) say(error.message);
  }
}

const kept = () => shown.result.detections.filter((cell) => cell.probability >= threshold);
const tellsAtypical = () => shown.result.atypical_count !== null;
const isAtypical = (cell) => cell.atypical >= 0.5;

function refresh() {
  $("result").hidden = $("zoom").hidden = !shown;
  $("invitation").hidden = Boolean(shown);
  if (shown) {
    const cells = kept(), area = shown.result.tissue_mm2;
    const density = area ? `, ${(cells.length / area).toFixed(1)} per mm²` : "";
    const atypical = tellsAtypical() ? `; ${cells.filter(isAtypical).length} atypical` : "";
    $("name").textContent = shown.name;
    $("count").textContent = cells.length;
    $("facts").textContent = `${cells.length === 1 ? "mitosis" : "mitoses"} in ${area.toPrecision(2)} mm²${density}${atypical}`;
    $("threshold").value = threshold;
    $("level").textContent = threshold.toFixed(2);
    $("gallery").replaceChildren(...cells.slice(0, MOST_TILES).map(tile));
  }
  draw();
}

function tile(cell) {
  const button = document.createElement("button"), canvas = document.createElement("canvas");
  const shrink = shown.bitmap.width / shown.width, side = TILE_UM / shown.result.mpp;
  const box = [cell.x - side / 2, cell.y - side / 2, side, side].map((px) => px * shrink);
  canvas.width = canvas.height = 128;
  canvas.getContext("2d").drawImage(shown.bitmap, ...box, 0, 0, 128, 128);
  button.append(canvas, cell.probability.toFixed(2) + (isAtypical(cell) ? " atypical" : ""));
  button.onclick = () => look(cell.x, cell.y, view.clientHeight / (3 * side));
  return button;
}

function draw() {
  view.width = view.clientWidth * devicePixelRatio;
  view.height = view.clientHeight * devicePixelRatio;
  if (!shown) return;
  const pen = view.getContext("2d"), scale = camera.scale * devicePixelRatio;
  pen.setTransform(scale, 0, 0, scale, view.width / 2 - camera.x * scale, view.height / 2 - camera.y * scale);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(shown.bitmap, 0, 0, shown.width, shown.height);
  for (const cell of kept()) {
    pen.beginPath();
    pen.arc(cell.x, cell.y, Math.max(RING_UM / shown.result.mpp, 6 / camera.scale), 0, 2 * Math.PI);
    for (const [colour, width] of [["#04301c", 4.5], ["#19f08c", 2.5]]) {
      Object.assign(pen, { strokeStyle: colour, lineWidth: width / camera.scale });
      pen.stroke();
    }
  }
}

const fitting = () => Math.min(view.clientWidth / shown.width, view.clientHeight / shown.height);
const fit = () => look(shown.width / 2, shown.height / 2, fitting());

function look(x, y, scale) {
  Object.assign(camera, { x, y, scale });
  draw();
}

// The place `dx`, `dy` from the middle of the canvas stays where it is.
function zoom(factor, dx = 0, dy = 0) {
  const scale = Math.min(Math.max(camera.scale * factor, fitting() / 2), Math.max(16, fitting()));
  const shift = 1 / camera.scale - 1 / scale;
  look(camera.x + dx * shift, camera.y + dy * shift, scale);
}

function download(extension, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  link.download = shown.name.replace(/\.[^.]*$/, "") + extension;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

const feature = (cell) => ({
  type: "Feature",
  geometry: { type: "Polygon", coordinates: [[...cell.outline, cell.outline[0]]] },
  properties: {
    objectType: "annotation",
    classification: isAtypical(cell) ? { name: "mitosis: atypical", color: [255, 0, 200] } : { name: "mitosis", color: [0, 200, 120] },
    measurements: { probability: cell.probability, atypical: cell.atypical ?? undefined },
  },
});

function take(files) {
  if (!files.length) return;
  file = files[0];
  analyse();
}

$("csv").onclick = () => {
  const columns = ["x", "y", "probability", ...(tellsAtypical() ? ["atypical"] : [])];
  const rows = [columns, ...kept().map((cell) => columns.map((name) => cell[name]))];
  download(".csv", rows.map((row) => `${row.join(",")}\n`).join(""));
};
$("geojson").onclick = () => {
  const mitoray = { model: shown.result.model };
  download(".geojson", JSON.stringify({ type: "FeatureCollection", features: kept().map(feature), mitoray }));
};
$("threshold").oninput = () => { threshold = $("threshold").valueAsNumber; refresh(); };
$("reset").onclick = () => { threshold = shown.stored; refresh(); };
$("closer").onclick = () => zoom(1.5);
$("further").onclick = () => zoom(1 / 1.5);
$("fit").onclick = fit;
$("file").onchange = () => { take($("file").files); $("file").value = ""; };
$("mpp").onchange = $("token").onchange = analyse;
document.ondragover = (event) => { event.preventDefault(); $("stage").classList.add("over"); };
document.ondragleave = () => $("stage").classList.remove("over");
document.ondrop = (event) => { event.preventDefault(); document.ondragleave(); take(event.dataTransfer.files); };
view.onwheel = (event) => {
  event.preventDefault();
  const [dx, dy] = [event.offsetX - view.clientWidth / 2, event.offsetY - view.clientHeight / 2];
  if (shown) zoom(Math.exp(-event.deltaY / 400), dx, dy);
};
view.onpointerdown = (event) => view.setPointerCapture(event.pointerId);
view.onpointermove = ({ buttons, movementX, movementY }) => {
  if (shown && buttons) look(camera.x - movementX / camera.scale, camera.y - movementY / camera.scale, camera.scale);
};
new ResizeObserver(draw).observe(view);
analyse();
