// Talks to the service, and to the user.
const $ = (id) => document.getElementById(id);

// Builds an element. Children that are strings stay text.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function say(text, retry = null) {
  $("message").textContent = text;
  $("alert").hidden = !text;
  $("retry").hidden = !retry;
  $("retry").onclick = retry;
}

const showNotes = (id, notes) => $(id).replaceChildren(...notes.map((note) => make("p", { className: "note" }, note)));
const plural = (count, one, many) => `${count} ${count === 1 ? one : many}`;

// `status` is 0 if the service did not answer.
class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Sends a request, and returns the answer or throws a `Refusal` that a person can act on.
async function call(path, { json, form, ...options } = {}) {
  const token = $("token").value.trim();
  if (/[^ -~]/.test(token)) throw new Refusal("That token is wrong. Enter the service's token above.", 401);
  options.headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (json) {
    options = { method: "POST", body: JSON.stringify(json), ...options };
    options.headers["Content-Type"] = "application/json";
  }
  if (form) {
    options = { method: "POST", body: new FormData(), ...options };
    for (const [name, value] of Object.entries(form)) if (value) options.body.append(name, value);
  }
  const answer = await fetch(`v1/${path}`, options).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw new Refusal("The service cannot be reached. Check that it is running, and your connection.", 0);
  });
  if (answer.ok) return answer;
  if (answer.status === 401) {
    $("token-field").hidden = false;
    throw new Refusal(`${token ? "That token is wrong. " : ""}Enter the service's token above.`, 401);
  }
  const refusal = await answer.json().catch(() => ({}));
  throw new Refusal(refusal.detail || `The service answered ${answer.status}.`, answer.status);
}

const ask = async (path, options) => (await call(path, options)).json();

// Reads a resolution as people type it, such as "0,25 µm/px". An empty field gives null.
function readMpp(id) {
  const text = $(id).value.trim();
  const number = text.match(/^(\d*[.,]?\d+)\s*([µμu]m?|microns?|mpp)?\s*((\/|per)\s*(px|pixel))?$/i);
  if (text && !number) throw new Refusal(`"${text}" is no resolution. Type the micrometres per pixel, such as 0.25.`, 422);
  return text ? Number(number[1].replace(",", ".")) : null;
}

function download(name, extension, content) {
  const link = make("a", { download: name.replace(/^.*\/|\.[^.]*$/g, "") + extension });
  link.href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

// A line of a list, with its state below its name.
function makeRow(name, state, isCurrent, onclick) {
  const row = make("button", { className: "row", onclick }, name, make("small", {}, state));
  row.setAttribute("aria-current", isCurrent);
  return row;
}

// Shows one of the panels beside the viewer, or none.
function showPanel(id) {
  for (const panel of ["result", "slide"]) $(panel).hidden = panel !== id;
  $("invitation").hidden = Boolean(id);
  $("reviewer-field").hidden = id !== "slide";
  $("mpp-field").hidden = id === "slide";
  if (id) $("lists").classList.remove("open");
}
