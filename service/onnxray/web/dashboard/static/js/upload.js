// The upload dialog. Files or a folder dropped anywhere on the page open it.

import { call, getJson, getText } from "./requests.js";
import { bundleFolderOf, chosenFiles, combine, dataFilesOf, droppedFiles, folderOf, isOnnx, modelsAmong, suggestedName } from "./upload/files.js";
import { requireReadable, send } from "./upload/transfer.js";

const LISTED_FILES = 4;
const SETTLE_MILLISECONDS = 1000;
const WHOLE_BUNDLE = "/"; // In the list of models, where it is no path.

const dialog = document.getElementById("upload");
const form = dialog.querySelector("form");
const { files: picker, main, model, version, dim } = form.elements;
const [progress, message, submit] = ["progress", ".message", ".primary"].map((part) => form.querySelector(part));
const marked = (...parts) => parts.map((part) => form.querySelector(`[data-${part}]`));
const [kindText, chosenText, leftOutText, missingText] = marked("kind", "chosen", "left-out", "missing");
const [joins, outcome, cancel] = marked("joins", "outcome", "cancel");
const { takes } = form.dataset; // "model", "bundle" or "either".
const prompts = [chosenText.textContent, leftOutText.textContent];
const folderPicker = Object.assign(document.createElement("input"), { type: "file", webkitdirectory: true });

let offered = []; // Everything that was dropped or chosen.
let early = []; // What came before any .onnx file. Each may be a model with another name, or data of one to come.
let sending = null; // { models, data }, once the choice is settled.
let suggestion = ""; // The name that we filled in, which the next file may replace.
let choosing = Promise.resolve();
let transfer = null; // An AbortController, while an upload is under way.

function say(element, ...content) {
  message.textContent = "";
  outcome.textContent = "";
  element.append(...content);
}

const subjectOf = (stored) => `${stored.bundle ?? stored.model}@${stored.version}`;

function linkTo(stored) {
  return Object.assign(document.createElement("a"), { href: stored.links.dashboard, textContent: `Open ${subjectOf(stored)}` });
}

// Choices take turns, and Upload waits for them, so that it sends just what the dialog shows.
function choose(step) {
  if (transfer) return;
  submit.disabled = true;
  const turn = choosing.then(step).catch((error) => say(message, error.message));
  choosing = turn;
  turn.then(() => choosing === turn && (submit.disabled = false));
}

const kind = () => (takes === "bundle" || main.value === WHOLE_BUNDLE ? "bundle" : "model");
const listed = (names) => names.slice(0, LISTED_FILES).join(", ") + (names.length > LISTED_FILES ? ` and ${names.length - LISTED_FILES} more` : "");

// Gives the model files to send, and the folder that the paths of all files start from.
function selection() {
  const isBundle = kind() === "bundle";
  const models = modelsAmong(offered).filter(({ path }) => isBundle || path === main.value);
  if (!models.length) return { models, folder: "" };
  return { models, folder: isBundle ? bundleFolderOf(models) : folderOf(models[0].path) };
}

async function offer(files) {
  sending = null;
  const added = await Promise.resolve(files).catch(() => {
    throw new Error("The folder could not be read.");
  });
  const before = main.value;
  offered = combine(early.length && added.some(isOnnx) ? early : offered, added, selection().folder);
  early = offered.some(isOnnx) ? [] : [...early, ...added];
  const models = modelsAmong(offered);
  main.replaceChildren(...models.map(({ path }) => new Option(path, path)));
  if (takes === "either" && models.length > 1) main.prepend(new Option(`All ${models.length}, as one bundle`, WHOLE_BUNDLE));
  const keepsChoice = !models.some((each) => added.includes(each));
  main.value = keepsChoice && before ? before : models[0]?.path;
  main.parentElement.hidden = models.length < 2 || takes === "bundle";
  await showChoice();
}

async function showChoice() {
  clearChoice();
  const { models, folder } = selection();
  const source = kind() === "bundle" && (folder || models.length > 1) ? folder : (models[0]?.path ?? "");
  if (model.value === suggestion || !model.value) model.value = suggestion = suggestedName(source);
  await showDestination();
  if (!models.length) throw new Error("There is no .onnx file among these. Choose one, or one archive alone.");
  await requireReadable(models);
  leftOutText.textContent = "Looking for data files…";
  const { data, missing } = await dataFilesOf(models, offered);
  const inFolder = ({ path, file }) => ({ path: path.slice(folder.length), file });
  sending = { models: models.map(inFolder), data: data.map(inFolder) };
  chosenText.textContent = listed([...sending.models, ...sending.data].map(({ path }) => path));
  const leftOut = offered.length - models.length - data.length;
  leftOutText.textContent = leftOut ? `Left out: ${leftOut} ${leftOut > 1 ? "files" : "file"} that the ${kind()} does not use` : "";
  if (missing.length) missingText.textContent = `Data is missing: ${listed(missing)}. Add it here, or the ${kind()} cannot be run.`;
}

function clearChoice() {
  sending = null;
  say(message);
  [chosenText.textContent, leftOutText.textContent] = prompts;
  missingText.textContent = "";
  kindText.textContent = kind();
}

async function showDestination() {
  const query = () => `${new URLSearchParams({ [kind()]: model.value })}${model.value === model.defaultValue ? "&own" : ""}`;
  const asked = query();
  const isSettled = !model.value || (model.value === model.defaultValue && version.defaultValue);
  const html = isSettled ? "" : await getText(`${form.dataset.destination}?${asked}`).catch(() => ""); // The upload will say what is wrong.
  if (asked === query()) joins.innerHTML = html.trim(); // Our own template, escaped by the server.
}

// Gives the model or bundle, if it exists.
async function find(collection, name) {
  const { items } = await getJson(`${collection}?${new URLSearchParams({ q: name, limit: 20 })}`);
  return items.find((each) => each.name === name);
}

// The browser tells of progress a moment late, so the last bytes may have left before the abort.
async function explainCancel(collection, name, before) {
  await new Promise((resolve) => setTimeout(resolve, SETTLE_MILLISECONDS));
  const after = await find(collection, name);
  if (!after?.latest || after.updated_at === before?.updated_at) return say(outcome, "The upload was cancelled.");
  const latest = await getJson(`${collection}/${name}/versions/latest`);
  say(outcome, "Cancel may have come too late: a new version has arrived. ", linkTo(latest));
}

function showStoring() {
  cancel.disabled = true;
  progress.removeAttribute("value");
  say(outcome, "Everything is sent and is being stored, so it is too late to cancel.");
}

async function upload(signal) {
  if (!sending) throw new Error("Choose an .onnx file, with any data files that it needs.");
  const sizes = dim.value.replace(/\s*=\s*/g, "=").split(/[\s,;]+/).filter(Boolean);
  const query = new URLSearchParams([["version", version.value.trim()], ...sizes.map((size) => ["dim", size])]);
  const name = model.value;
  const collection = `${form.dataset.api}/${kind()}s`;
  const address = `${collection}/${encodeURIComponent(name)}`;
  await requireReadable([...sending.models, ...sending.data]);
  await call(`${address}/preflight`, { method: "POST" }); // A refusal in mid-upload would look like an outage.
  const before = await find(collection, name);
  try {
    const watch = { signal, onProgress: (share) => (progress.value = share), onSent: showStoring };
    showAnswer(await send(`${address}/versions?${query}`, sending, watch));
  } catch (error) {
    if (!signal.aborted) throw error;
    await explainCancel(collection, name, before);
  }
}

function showAnswer({ version: stored, isNew }) {
  if (isNew) return location.assign(stored.links.dashboard);
  say(outcome, `${subjectOf(stored)} has these files already, so nothing was added. `, linkTo(stored));
  if (!dialog.open) dialog.showModal();
}

function reset() {
  form.reset();
  [offered, early, suggestion] = [[], [], ""];
  main.replaceChildren();
  main.parentElement.hidden = true;
  joins.textContent = "";
  clearChoice();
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
