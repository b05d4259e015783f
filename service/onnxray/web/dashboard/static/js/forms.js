// Forms that call the API. parts/actions.html has the macros that write them, and says what their attributes mean.

import { call, getText } from "./requests.js";

const BODIES = {
  json: (fields) => ({ body: JSON.stringify(asObject(fields)) }),
  query: (fields) => ({ query: new URLSearchParams(fields.map(asParameter)) }),
  text: (fields) => ({ body: fields.find((field) => field.matches("textarea")).value }),
  file: (fields) => ({
    body: fields.find((field) => field.type === "file").files[0],
    query: new URLSearchParams(fields.filter((field) => field.type !== "file").map(asParameter)),
  }),
};

const pendingAdvice = new WeakMap(); // By form: a promise of whether a warning came.

function isGiven(field) {
  if (field.matches(":disabled")) return false;
  if (["checkbox", "radio"].includes(field.type) && !field.checked) return false;
  return field.matches("textarea") || field.value.trim() !== "";
}

function valueOf(field) {
  if ("json" in field.dataset) return JSON.parse(field.value);
  if ("shape" in field.dataset) return field.value.match(/\d+/g).map(Number);
  return field.type === "number" ? field.valueAsNumber : field.value.trim();
}

function asParameter(field) {
  return [field.name, "key" in field.dataset ? `${field.dataset.key}=${field.value}` : field.value];
}

function asObject(fields) {
  const body = {};
  for (const field of fields) {
    const { name, dataset } = field;
    const value = valueOf(field);
    if ("merge" in dataset) Object.assign(body, value);
    else if ("key" in dataset) body[name] = { ...body[name], [dataset.key]: value };
    else if ("item" in dataset) body[name] = [...(body[name] ?? []), value];
    else if ("list" in dataset) body[name] = value.split(/[\s,]+/).filter(Boolean);
    else body[name] = value;
  }
  return body;
}

function fillIn(address, values) {
  return address.replace(/(?:\{|%7B)(\w+)(?:\}|%7D)/g, (_, name) => encodeURIComponent(values[name]));
}

// The API reads an empty list as "all", which is not what a group with no box ticked means.
function requireChoices(form) {
  for (const group of form.querySelectorAll("[data-at-least-one]")) {
    if (!group.querySelector(":checked")) throw new Error(group.dataset.atLeastOne);
  }
}

async function send(form) {
  requireChoices(form);
  const { method, url, body: kind, headers } = form.dataset;
  const named = [...form.querySelectorAll("[name]")];
  const [inPath, others] = [true, false].map((wanted) => named.filter((field) => url.includes(`{${field.name}}`) === wanted));
  const path = fillIn(url, Object.fromEntries(inPath.map((field) => [field.name, field.value.trim()])));
  const { body, query } = BODIES[kind]?.(others.filter(isGiven)) ?? {};
  const response = await call(query?.size ? `${path}?${query}` : path, { method, body, headers: JSON.parse(headers ?? "{}") });
  return response.status === 204 ? {} : response.json();
}

function moveOn(form, answer) {
  const next = new URL(fillIn(form.dataset.then ?? "", answer), location.href);
  if (next.pathname === location.pathname && next.search === location.search) location.reload();
  else if (form.dataset.method === "DELETE") location.replace(next); // Back should not lead to what is gone.
  else location.assign(next);
}

// A secret is in this one answer. It is put in no address or storage, and goes when its dialog closes.
function showSecret(form, answer) {
  const dialog = form.closest("dialog");
  dialog.replaceChildren(dialog.querySelector("template[data-secret]").content);
  dialog.querySelector("pre").textContent = answer.secret;
  dialog.addEventListener("close", () => {
    dialog.replaceChildren();
    moveOn(form, answer);
  });
  if (!dialog.open) dialog.showModal();
  dialog.querySelector("button").focus();
}

function setBusy(form, busy) {
  form.ariaBusy = busy;
  for (const button of form.querySelectorAll("button")) button.disabled = busy;
}

async function submit(form) {
  if (form.ariaBusy === "true") return;
  const message = form.querySelector(".message");
  const focused = document.activeElement;
  message.textContent = "";
  setBusy(form, true);
  try {
    if (await pendingAdvice.get(form)) return setBusy(form, false); // Its warning has not been seen yet.
    const answer = await send(form);
    (answer.secret ? showSecret : moveOn)(form, answer); // It stays busy until the next page comes.
  } catch (error) {
    message.textContent = error.message;
    setBusy(form, false);
    form.closest("dialog:not([open])")?.showModal();
    focused.focus();
    message.scrollIntoView({ block: "nearest" });
  }
}

function applies(form, { when, is, if: needed, unless }) {
  if (when) return form.elements.namedItem(when).value.trim() === is;
  return needed ? Boolean(form.querySelector(needed)) : !form.querySelector(unless);
}

function showWhatApplies(form) {
  for (const part of form.querySelectorAll("[data-when], [data-if], [data-unless]")) {
    part.hidden = !applies(form, part.dataset);
    part.disabled = part.hidden;
  }
}

function askForAdvice(form) {
  const part = form.querySelector("[data-advice]");
  const address = part && fillIn(part.dataset.advice, Object.fromEntries(new FormData(form)));
  if (!part || address === part.dataset.asked) return;
  part.dataset.asked = address;
  const show = (html) => {
    if (address !== part.dataset.asked) return false;
    pendingAdvice.delete(form);
    part.innerHTML = html.trim(); // Our own template, escaped by the server.
    return part.hasChildNodes();
  };
  pendingAdvice.set(form, getText(address).catch(() => "").then(show)); // Sending the form will say what is wrong.
}

function update(form) {
  showWhatApplies(form);
  askForAdvice(form);
}

document.addEventListener("submit", (event) => {
  if (!event.target.matches("[data-url]")) return;
  event.preventDefault();
  submit(event.target);
});

document.addEventListener("input", ({ target }) => target.form && update(target.form));
// Back restores what was chosen in a form.
addEventListener("pageshow", () => [...document.forms].forEach(showWhatApplies));

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-open]")) {
    target.nextElementSibling.showModal();
    update(target.nextElementSibling.querySelector("form"));
  }
  if (target.matches("[data-close]")) target.closest("dialog").close();
});

// A request cannot be called back, so Escape must not seem to do that.
document.addEventListener("cancel", (event) => event.target.querySelector("[aria-busy=true]") && event.preventDefault(), true);

// Back can restore a page as it was left, with its form still busy and its contents out of date.
addEventListener("pageshow", ({ persisted }) => persisted && document.querySelector("form[aria-busy=true]") && location.reload());
