// Images and patches that are opened in the page. Each is sent whole, and is not kept.
const TILE_UM = 32, TILE_PX = 112;
const images = { entries: [], shown: null, threshold: 0.5, queue: Promise.resolve() };

const isAtypical = (cell) => cell.atypical >= 0.5;
const listKept = ({ result }, threshold) => result.detections.filter((cell) => cell.probability >= threshold);

function openImages(files) {
  const entries = files.map((file) => ({ file }));
  images.entries.push(...entries);
  entries.forEach(analyse);
  showImage(entries[0]);
}

// Queues an image. A typed resolution serves only where the file has none, unless it `overrules`.
function analyse(entry) {
  Object.assign(entry, { result: null, error: null });
  images.queue = images.queue.then(async () => {
    try {
      entry.model = await describeModel();
      entry.typed = readMpp("mpp");
      entry.form = { file: entry.file, [entry.overrules ? "mpp" : "fallback_mpp"]: entry.typed };
      const threshold = Math.min($("threshold").min, entry.model.threshold);
      entry.result = await (entry.model.segmenter
        ? ask("detect", { form: { ...entry.form, threshold } })
        : ask("classify", { form: entry.form }));
    } catch (error) {
      entry.error = error.message;
    }
    await (entry === images.shown ? showImage(entry) : listImages());
  });
}

// Asks again for every image that failed, and for `also`.
function retryImages(also = null) {
  images.entries.filter((entry) => entry.error || entry === also).forEach(analyse);
  if (images.shown) showImage(images.shown);
}

function describeEntry(entry) {
  if (!entry.result) return entry.error ? "failed" : "searching …";
  if (!entry.model.segmenter) return `${entry.result.label}, ${entry.result.probability.toFixed(2)}`;
  return plural(listKept(entry, entry.model.threshold).length, "mitosis", "mitoses");
}

function listImages() {
  $("images-part").hidden = !images.entries.length;
  if (images.entries.length > 1) $("lists").hidden = $("menu").hidden = false;
  const toRow = (entry) => makeRow(entry.file.name, describeEntry(entry), entry === images.shown, () => showImage(entry));
  $("images").replaceChildren(...images.entries.map(toRow));
}

async function decode(entry) {
  try {
    const bitmap = await createImageBitmap(entry.file);
    return { bitmap, size: [bitmap.width, bitmap.height] };
  } catch { // browsers cannot decode TIFF
    const answer = await call("preview", { form: entry.form });
    return { bitmap: await createImageBitmap(await answer.blob()), size: answer.headers.get("Image-Size").split(" ").map(Number) };
  }
}

async function showImage(entry) {
  closeSlide();
  Object.assign(images, { shown: entry, picture: null });
  viewer.clear();
  showPanel(null);
  listImages();
  if (!entry.result) return entry.error ? say(entry.error, () => retryImages()) : say(`Searching ${entry.file.name} …`);
  const { result } = entry, picture = await decode(entry).catch((error) => void (entry.error = error.message));
  if (images.shown !== entry || entry.result !== result) return;
  if (!picture) return showImage(Object.assign(entry, { result: null }));
  Object.assign(images, { picture, threshold: entry.model.threshold });
  const failed = images.entries.filter((own) => own.error).length;
  say(failed ? `${plural(failed, "other file", "other files")} failed: see the list.` : "", () => retryImages());
  showPanel("result");
  viewer.open(picture.size, [0, 0, ...picture.size], result.mpp, 512, (pen, halvings, column, row) => {
    pen.imageSmoothingQuality = "high";
    pen.drawImage(picture.bitmap, -512 * column, -512 * row, ...picture.size.map((side) => side / 2 ** halvings));
  });
  $("name").textContent = entry.file.name;
  $("detection").hidden = !entry.model.segmenter;
  $("resolution").hidden = !result.mpp;
  $("resolution").textContent = `${result.mpp} µm per pixel, ${result.mpp === entry.typed ? "as typed" : "from the file"}`;
  showNotes("notes", result.notes ?? []);
  (entry.model.segmenter ? showDetections : showClass)();
}

function showClass() {
  const { label, probability } = images.shown.result;
  $("count").textContent = label;
  $("facts").textContent = `probability of ${images.shown.model.positive.join(" or ")}: ${probability.toFixed(2)}`;
  $("gallery").replaceChildren();
}

function showDetections() {
  const { result } = images.shown, cells = listKept(images.shown, images.threshold), area = result.tissue_mm2;
  const density = area ? `, ${(cells.length / area).toFixed(1)} per mm²` : "";
  const atypical = result.atypical_count === null ? "" : `; ${cells.filter(isAtypical).length} atypical`;
  $("count").textContent = cells.length;
  $("facts").textContent = `${cells.length === 1 ? "mitosis" : "mitoses"} in ${area.toPrecision(2)} mm²${density}${atypical}`;
  $("threshold").value = images.threshold;
  $("level").textContent = images.threshold.toFixed(2);
  $("gallery").replaceChildren(...cells.map(makeThumbnail));
  viewer.show("excluded", outlineExclusions(result.exclusions));
  viewer.show("marks", cells.map((cell) => viewer.ring(cell, isAtypical(cell) ? "atypical" : "mitosis")));
}

const outlineExclusions = (exclusions) =>
  exclusions.map(({ rings }) => viewer.outline(rings, "#444", { weight: 1, dashArray: "4 4", fill: true, fillOpacity: 0.35 }));

function makeThumbnail(cell) {
  const { bitmap, size } = images.picture, side = TILE_UM / images.shown.result.mpp;
  const canvas = make("canvas", { width: TILE_PX, height: TILE_PX });
  const box = [cell.x - side / 2, cell.y - side / 2, side, side].map((px) => (px * bitmap.width) / size[0]);
  canvas.getContext("2d").drawImage(bitmap, ...box, 0, 0, TILE_PX, TILE_PX);
  const caption = cell.probability.toFixed(2) + (isAtypical(cell) ? " atypical" : "");
  return make("button", { onclick: () => viewer.look(cell.x, cell.y) }, canvas, caption);
}

function toFeature(cell) {
  const { origin } = images.shown.result;
  const ring = [...cell.outline, cell.outline[0]].map((place) => place.map((px, axis) => +(px - origin[axis]).toFixed(1)));
  return {
    type: "Feature",
    geometry: { type: "Polygon", coordinates: [ring] },
    properties: {
      objectType: "annotation",
      classification: isAtypical(cell) ? { name: "mitosis: atypical", color: [255, 0, 200] } : { name: "mitosis", color: [0, 200, 120] },
      measurements: { probability: cell.probability, atypical: cell.atypical ?? undefined },
    },
  };
}

$("csv").onclick = () => {
  const columns = ["x", "y", "probability", ...(images.shown.result.atypical_count === null ? [] : ["atypical"])];
  const rows = [columns, ...listKept(images.shown, images.threshold).map((cell) => columns.map((name) => cell[name]))];
  download(images.shown.file.name, ".csv", rows.map((row) => `${row.join(",")}\n`).join(""));
};
$("geojson").onclick = () => {
  const features = listKept(images.shown, images.threshold).map(toFeature), mitoray = { model: images.shown.result.model };
  download(images.shown.file.name, ".geojson", JSON.stringify({ type: "FeatureCollection", features, mitoray }));
};
$("threshold").oninput = () => {
  images.threshold = $("threshold").valueAsNumber;
  showDetections();
};
$("reset").onclick = () => {
  images.threshold = images.shown.model.threshold;
  showDetections();
};
$("mpp").onchange = () => {
  if (images.shown) images.shown.overrules = true;
  retryImages(images.shown);
};
