// The upload dialog. Files or a folder dropped anywhere on the page open it.

import { call, getJson, getText } from "./requests.js";
import { chosenFiles, dataFilesOf, droppedFiles, modelsAmong, suggestedName } from "./upload/files.js";
import { requireReadable, send } from "./upload/transfer.js";

const LISTED_FILES = 4;
const SETTLE_MILLISECONDS = 1000;

const dialog = document.getElementById("upload");
const form = dialog.querySelector("form");
const { files: picker, main, model, version, dim } = form.elements;
const [progress, message, submit] = ["progress", ".message", ".primary"].map((part) => form.querySelector(part));
const [chosenText, leftOutText, joins, outcome, cancel] = ["chosen", "left-out", "joins", "outcome", "cancel"].map(
  (part) => form.querySelector(`[data-${part}]`),
);
const prompts = [chosenText.textContent, leftOutText.textContent];
const folderPicker = Object.assign(document.createElement("input"), { type: "file", webkitdirectory: true });

let offered = []; // Everything that was dropped or chosen.
let sending = []; // The model file, then its data files.
let suggestion = ""; // The name that we filled in, which the next file may replace.
let choosing = Promise.resolve();
let transfer = null; // An AbortController, while an upload is under way.

function say(element, ...content) {
  message.textContent = "";
  outcome.textContent = "";
  element.append(...content);
}

function linkTo({ model, version, links }) {
  return Object.assign(document.createElement("a"), { href: links.dashboard, textContent: `Open ${model}@${version}` });
}

// Choices take turns, and Upload waits for them, so that it sends just what the dialog shows.
function choose(step) {
  if (transfer) return;
  submit.disabled = true;
  const turn = choosing.then(step).catch((error) => say(message, error.message));
  choosing = turn;
  turn.then(() => choosing === turn && (submit.disabled = false));
}

async function offer(files) {
  sending = [];
  offered = await Promise.resolve(files).catch(() => {
    throw new Error("The folder could not be read.");
  });
  const models = modelsAmong(offered);
  main.replaceChildren(...models.map(({ path }) => new Option(path, path)));
  main.parentElement.hidden = models.length < 2;
  await showChoice();
}

async function showChoice() {
  sending = [];
  say(message);
  [chosenText.textContent, leftOutText.textContent] = prompts;
  const chosen = offered.find(({ path }) => path === main.value);
  if (model.value === suggestion || !model.value) model.value = suggestion = chosen ? suggestedName(chosen) : "";
  await showDestination();
  if (!chosen) throw new Error("There is no .onnx file among these. Choose one, or one archive alone.");
  await requireReadable([chosen]);
  sending = [chosen, ...(await dataFilesOf(chosen, offered))];
  const [more, leftOut] = [sending.length - LISTED_FILES, offered.length - sending.length];
  const paths = sending.slice(0, LISTED_FILES).map(({ path }) => path);
  chosenText.textContent = paths.join(", ") + (more > 0 ? ` and ${more} more` : "");
  leftOutText.textContent = leftOut ? `Left out: ${leftOut} ${leftOut > 1 ? "files" : "file"} that the model does not use` : "";
}

async function showDestination() {
  const name = model.value;
  const isOwnPage = name === model.defaultValue;
  const address = `${form.dataset.destination}?${new URLSearchParams({ model: name })}`;
  const html = isOwnPage || !name ? "" : await getText(address).catch(() => ""); // The upload will say what is wrong.
  if (name === model.value) joins.innerHTML = html.trim(); // Our own template, escaped by the server.
}

async function latestOf(name) {
  const { items } = await getJson(`${form.dataset.upload}?${new URLSearchParams({ q: name, limit: 20 })}`);
  return items.find((each) => each.name === name)?.latest;
}

// The browser tells of progress a moment late, so the last bytes may have left before the abort.
async function explainCancel(name, before) {
  await new Promise((resolve) => setTimeout(resolve, SETTLE_MILLISECONDS));
  const latest = await latestOf(name);
  if (!latest || latest.created_at === before?.created_at) say(outcome, "The upload was cancelled.");
  else say(outcome, "Cancel may have come too late: a new version has arrived. ", linkTo(latest));
}

function showStoring() {
  cancel.disabled = true;
  progress.removeAttribute("value");
  say(outcome, "Everything is sent and is being stored, so it is too late to cancel.");
}

async function upload(signal) {
  if (!sending.length) throw new Error("Choose an .onnx file, with any data files that it needs.");
  const sizes = dim.value.replace(/\s*=\s*/g, "=").split(/[\s,;]+/).filter(Boolean);
  const query = new URLSearchParams([["version", version.value.trim()], ...sizes.map((size) => ["dim", size])]);
  const name = model.value;
  const address = `${form.dataset.upload}/${encodeURIComponent(name)}`;
  await requireReadable(sending);
  await call(`${address}/preflight`, { method: "POST" }); // A refusal in mid-upload would look like an outage.
  const before = await latestOf(name);
  try {
    const watch = { signal, onProgress: (share) => (progress.value = share), onSent: showStoring };
    showAnswer(await send(`${address}/versions?${query}`, sending, watch));
  } catch (error) {
    if (!signal.aborted) throw error;
    await explainCancel(name, before);
  }
}

function showAnswer({ version: stored, isNew }) {
  if (isNew) return location.assign(stored.links.dashboard);
  const text = `${stored.model}@${stored.version} has these files already, so nothing was added.`;
  say(outcome, `${text.replaceAll("`", "")} `, linkTo(stored));
  if (!dialog.open) dialog.showModal();
}

function reset() {
  form.reset();
  [offered, sending, suggestion] = [[], [], ""];
  [chosenText.textContent, leftOutText.textContent] = prompts;
  main.parentElement.hidden = true;
  joins.textContent = "";
  say(message);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  say(message);
  transfer = new AbortController();
  Object.assign(progress, { hidden: false, value: 0 });
  submit.disabled = picker.disabled = true;
  await upload(transfer.signal).catch((error) => {
    say(message, error.message);
    if (!dialog.open) dialog.showModal();
  });
  transfer = null;
  progress.hidden = true;
  submit.disabled = picker.disabled = cancel.disabled = false;
});

for (const input of [picker, folderPicker]) {
  input.addEventListener("change", () => {
    const files = chosenFiles(input);
    input.value = ""; // So that the same file can be chosen again after it has been mended.
    choose(() => offer(files));
  });
}
main.addEventListener("change", () => choose(showChoice));
model.addEventListener("input", showDestination);
form.querySelector("[data-choose-folder]").addEventListener("click", () => folderPicker.click());
cancel.addEventListener("click", () => (transfer ? transfer.abort() : dialog.close()));
dialog.addEventListener("cancel", (event) => {
  if (event.target !== dialog || !transfer) return;
  event.preventDefault();
  cancel.click();
});
dialog.addEventListener("close", () => transfer || dialog.open || reset());
document.addEventListener("click", ({ target }) => target.matches("[data-open-upload]") && dialog.showModal());

// Another dialog may take files of its own, such as samples.
const takesDrop = ({ dataTransfer }) => dataTransfer.types.includes("Files") && !document.querySelector("dialog[open]:not(#upload)");

document.addEventListener("dragover", (event) => takesDrop(event) && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!takesDrop(event)) return;
  event.preventDefault();
  const files = droppedFiles(event.dataTransfer);
  choose(() => offer(files));
  if (!dialog.open) dialog.showModal();
});
