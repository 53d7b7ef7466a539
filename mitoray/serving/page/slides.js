// The service's slides: their list, their uploads and their jobs.
const PART_BYTES = 2 ** 23, POLL_MS = 1500;
const slides = { rows: [], shown: null, listed: "", isCutOff: false };

const isInHand = ({ state }) => state === "queued" || state === "counting";

function describeScore({ mitotic_score: score, score_range: range }) {
  if (score === null) return "no score";
  return `score ${score}${range && range[0] < range[1] ? ` (${range.join(" to ")})` : ""}`;
}

function describeRow({ state, progress, standing }) {
  if (state === "counting") return `counting, ${Math.round(100 * progress)}%`;
  if (state === "new") return "not counted";
  return standing && !["queued", "failed"].includes(state) ? `${state}: ${describeScore(standing)}` : state;
}

function listSlides() {
  const rows = slides.rows.map((row) => [row.name, describeRow(row), row.id === slides.shown?.id, row.id]);
  if (slides.listed === JSON.stringify(rows)) return; // a row that is replaced would lose its focus
  slides.listed = JSON.stringify(rows);
  const parts = rows.map(([name, state, isCurrent, id]) => makeRow(name, state, isCurrent, () => openSlide(id)));
  $("slides").replaceChildren(...(parts.length ? parts : [make("p", { className: "soft" }, "The folder holds no slide.")]));
}

// Fetches the list, and whatever has changed of the slide that is shown.
async function refreshSlides() {
  slides.rows = await ask("slides");
  listSlides();
  const before = slides.shown, row = slides.rows.find(({ id }) => id === before?.id);
  if (!row) return;
  const hasEnded = isInHand(before) && !isInHand(row);
  if (hasEnded || row.result !== before.result) return openSlide(row.id);
  showJob(Object.assign(before, row));
  if (review.tally && row.standing?.revision > review.tally.revision) await refreshReview();
}

async function pollSlides() {
  try {
    if (!document.hidden) await refreshSlides();
    if (slides.isCutOff) {
      say("");
      viewer.tiles?.redraw();
    }
    slides.isCutOff = false;
  } catch (error) {
    slides.isCutOff = true;
    say(error.message, () => attempt(refreshSlides));
  }
  setTimeout(pollSlides, POLL_MS);
}

// Runs an action of the user's, and tells them if it fails.
async function attempt(action) {
  try {
    await action();
  } catch (error) {
    say(error.message, error.status === 422 ? null : () => (say(""), attempt(action)));
  }
}

function closeSlide() {
  slides.shown = null;
  closeReview();
  listSlides();
  history.replaceState(null, "", location.pathname);
}

function openSlide(id) {
  closeSlide();
  images.shown = null;
  listImages();
  viewer.clear();
  say("");
  const opening = (slides.opening = {});
  return attempt(async () => {
    const slide = await ask(`slides/${id}`).catch((error) => {
      if (slides.opening === opening) showPanel(null);
      throw error;
    });
    if (slides.opening !== opening || images.shown) return;
    slides.shown = slide;
    history.replaceState(null, "", `#${id}`);
    listSlides();
    showPanel("slide");
    $("slide-name").textContent = slide.name;
    $("slide-mpp").value = slide.mpp ?? "";
    showJob(slide);
    viewer.open(slide.size, slide.bounds, slide.mpp, slide.tile_px, async (pen, halvings, column, row, signal) => {
      const answer = await call(`slides/${id}/tiles/${halvings}/${column}/${row}`, { signal });
      pen.drawImage(await createImageBitmap(await answer.blob()), 0, 0);
    });
    if (slide.standing) await openReview(slide);
  });
}

function showJob(slide) {
  const blank = slide.shallow && !slide.standing ? "This slide has no reduced levels. Zoom in, or count it to see all of it." : "";
  $("slide-fault").textContent = slide.error ?? blank;
  $("slide-fault").hidden = !$("slide-fault").textContent;
  $("progress").hidden = $("cancel").hidden = !isInHand(slide);
  $("progress").value = slide.progress ?? 0;
  $("start").hidden = isInHand(slide);
  $("start").textContent = slide.standing ? "Count again" : "Count";
}

const startCount = (id, mpp = null) => call(`slides/${id}/job`, { json: { mpp } });

// Sends a slide in parts. It goes on where an earlier try stopped.
async function uploadSlide(file) {
  const state = make("small"), stopper = new AbortController(), { signal } = stopper;
  const row = make("button", { className: "row", onclick: () => stopper.abort() }, file.name, state);
  $("uploads").append(row);
  let receipt;
  try {
    receipt = await ask("uploads", { json: { name: file.name, size: file.size, version: `${file.lastModified}` } });
    do {
      const { id, received } = receipt, body = file.slice(received, received + PART_BYTES);
      state.textContent = `uploading, ${Math.round((100 * received) / file.size)}%: click to cancel`;
      receipt = await ask(`uploads/${id}?offset=${received}`, { method: "PUT", body, signal });
    } while (receipt.received < file.size);
    if (receipt.slide) await startCount(receipt.slide);
    await refreshSlides();
  } catch (error) {
    if (!signal.aborted) throw new Refusal(`${file.name} was not uploaded. ${error.message}`, error.status);
    await call(`uploads/${receipt.id}`, { method: "DELETE" });
  } finally {
    row.remove();
  }
}

function uploadSlides(files) {
  $("lists").classList.add("open");
  files.reduce((before, file) => before.then(() => attempt(() => uploadSlide(file))), Promise.resolve());
}

$("start").onclick = () => attempt(async () => {
  const slide = slides.shown, typed = readMpp("slide-mpp");
  await startCount(slide.id, typed === slide.mpp && !slide.standing ? null : typed);
  showJob(Object.assign(slide, { state: "queued", error: null }));
  await refreshSlides();
});
$("cancel").onclick = () => attempt(async () => {
  await call(`slides/${slides.shown.id}/job`, { method: "DELETE" });
  await refreshSlides();
});
$("count-all").onclick = () => attempt(async () => {
  for (const row of slides.rows) if (!row.standing && !isInHand(row)) await startCount(row.id);
  await refreshSlides();
});
