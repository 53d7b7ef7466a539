// Starts the page, and takes the files that are given to it.
const SLIDE_NAME = /\.(svs|ndpi|scn|bif|czi|dcm|qptiff|svslide)$/i, LARGEST_IMAGE_BYTES = 2 ** 26;
let hasSlides = false;

async function describeModel() {
  const model = await ask("model");
  $("model").textContent = `model ${model.model}${model.synthetic ? ", trained on synthetic tissue" : ""}`;
  if (!model.segmenter) $("invitation").firstChild.textContent = "Drop patches of single cells here";
  if (model.slides && !hasSlides) {
    hasSlides = true;
    $("lists").hidden = $("slides-part").hidden = $("menu").hidden = false;
    $("invited").textContent = "Or choose a slide from the list.";
    const wanted = location.hash.slice(1);
    if (/^\w+$/.test(wanted)) openSlide(wanted);
    else if (!images.shown) $("lists").classList.add("open");
    pollSlides();
  }
  return model;
}

function start() {
  say("");
  attempt(async () => {
    await describeModel();
    retryImages();
  });
}

function takeFiles(files) {
  const isSlide = (file) => hasSlides && (SLIDE_NAME.test(file.name) || file.size > LARGEST_IMAGE_BYTES);
  const large = files.filter(isSlide), small = files.filter((file) => !isSlide(file));
  if (small.length) openImages(small);
  if (large.length) uploadSlides(large);
}

for (const [id, take] of [["file", takeFiles], ["upload", uploadSlides]]) {
  $(id).onchange = () => {
    take([...$(id).files]);
    $(id).value = "";
  };
}
$("token").onchange = start;
$("menu").onclick = () => $("lists").classList.toggle("open");
document.ondragover = (event) => {
  event.preventDefault();
  $("stage").classList.add("over");
};
document.ondragleave = () => $("stage").classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  document.ondragleave();
  takeFiles([...event.dataTransfer.files]);
};
closeReview();
readReviewer();
start();
