// The upload dialog. Files dropped anywhere on the page open it.

import { UNREACHABLE, call, csrfHeader, problemText } from "./requests.js";

const dialog = document.getElementById("upload");
const form = dialog.querySelector("form");
const { files, model, version, dim } = form.elements;
const [progress, message, submit] = ["progress", ".message", ".primary"].map((part) => form.querySelector(part));
let transfer = null;

function modelFile() {
  const chosen = [...files.files];
  const models = chosen.length === 1 ? chosen : chosen.filter((file) => /\.onnx$/i.test(file.name));
  return models.length === 1 ? models[0] : null;
}

function showChoice() {
  const main = modelFile();
  message.textContent = "";
  if (!files.files.length) return;
  form.querySelector("[data-chosen]").textContent = [...files.files].map((file) => file.name).join(", ");
  if (main && !model.value) {
    const stem = main.name.replace(/(\.(onnx|zip|tar|tgz|gz))+$/i, "");
    model.value = stem.replace(/[^\w.-]+/g, "-").replace(/^[_.-]+/, "");
  }
}

function send(url, body) {
  return new Promise((resolve, reject) => {
    transfer = new XMLHttpRequest(); // fetch tells nothing of an upload's progress.
    transfer.open("POST", url);
    for (const header of Object.entries(csrfHeader)) transfer.setRequestHeader(...header);
    transfer.upload.onprogress = (event) => (progress.value = event.loaded / event.total);
    transfer.onload = ({ target: { status, responseText } }) =>
      status < 300 ? resolve(JSON.parse(responseText)) : reject(new Error(problemText(status, responseText)));
    transfer.onerror = () => reject(new Error(`${UNREACHABLE} It may have refused a file this large.`));
    transfer.onabort = () => reject(new Error("The upload was cancelled."));
    transfer.send(body);
  });
}

async function upload() {
  const main = modelFile();
  if (!main) throw new Error("Choose exactly one .onnx file, with any data files that it needs.");
  const body = new FormData();
  for (const file of files.files) body.append(file === main ? "model" : "data", file);
  const sizes = dim.value.replace(/\s*=\s*/g, "=").split(/[\s,;]+/).filter(Boolean);
  const query = new URLSearchParams([["version", version.value.trim()], ...sizes.map((size) => ["dim", size])]);
  const address = `${form.dataset.upload}/${encodeURIComponent(model.value)}`;
  await call(`${address}/preflight`, { method: "POST" }); // A refusal in mid-upload would look like an outage.
  if (!dialog.open) return;
  location.assign((await send(`${address}/versions?${query}`, body)).links.dashboard);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  message.textContent = "";
  Object.assign(progress, { hidden: false, value: 0 });
  submit.disabled = true;
  await upload().catch((error) => (message.textContent = error.message));
  progress.hidden = true;
  submit.disabled = false;
});
files.addEventListener("change", showChoice);
dialog.addEventListener("close", () => transfer?.abort());
form.querySelector("[data-cancel]").addEventListener("click", () => dialog.close());
document.querySelector("[data-open-upload]").addEventListener("click", () => dialog.showModal());

document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  files.files = event.dataTransfer.files;
  showChoice();
  if (!dialog.open) dialog.showModal();
});
