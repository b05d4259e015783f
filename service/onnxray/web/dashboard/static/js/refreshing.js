// Keeps an open page current, by fetching it again and patching in what has changed. A template can say:
//
//   data-pending  Something here will change soon, so look often. Every "queued" or "running" badge has it.
//   data-load     The address of this element's content, which is fetched after the page.
//   data-still    On the body: look only while something is pending.

import { holdsWork, patchBody } from "./patching.js";
import { getText } from "./requests.js";

const SHORTEST_PAUSE_MILLISECONDS = 1000;
const LONGEST_PAUSE_MILLISECONDS = 10_000;
const REST_FACTOR = 5; // A page rests this many times as long as it took, so that a slow one cannot occupy the service.

// Patching starts no script and restarts none, so a page with others has to be loaded whole. Those that a
// browser's extensions add do not count.
const OUR_SCRIPTS = 'script[src^="/"], script[data-marks], link[href^="/"]';
const scriptsOf = (root) => [...root.querySelectorAll(OUR_SCRIPTS)].map((each) => each.outerHTML).join();

const scripts = scriptsOf(document);
const parts = new Map(); // The HTML of each part that has been loaded, by its address.
const requested = new Set(); // The addresses of those that load only on request, once they are asked for.
let latestBody = document.body.cloneNode(true);
let changedAt = performance.now();

function show() {
  const body = latestBody.cloneNode(true);
  for (const part of body.querySelectorAll("[data-load]")) {
    if (parts.has(part.dataset.load)) part.innerHTML = parts.get(part.dataset.load); // Our own template, escaped by the server.
  }
  patchBody(body);
}

async function loadPart(url) {
  try {
    parts.set(url, await getText(url));
  } catch (error) {
    const message = Object.assign(document.createElement("p"), { className: "message", textContent: error.message });
    if (!parts.has(url)) parts.set(url, message.outerHTML);
  }
  show();
}

// One at a time, so that a long list does not take all of the service's threads.
async function loadParts() {
  for (const { dataset } of latestBody.querySelectorAll("[data-load]")) {
    if (!("onRequest" in dataset) || requested.has(dataset.load)) await loadPart(dataset.load);
  }
}

// A form that has been sent leads to the next page itself.
const isSending = () => document.querySelector("form[aria-busy=true]");
const isPending = () => document.querySelector("[data-pending]");

function reloadUnlessInUse() {
  if (!holdsWork(document.body) && !isSending()) location.reload();
}

async function refresh() {
  let html;
  try {
    html = await getText(location.href);
  } catch (error) {
    // Loaded whole, the page says what is wrong. An outage is waited out.
    if ([401, 403, 404].includes(error.status)) reloadUnlessInUse();
    return;
  }
  const fresh = new DOMParser().parseFromString(html, "text/html");
  if (scriptsOf(fresh) !== scripts || fresh.body.className !== latestBody.className) return reloadUnlessInUse();
  if (isSending()) return;
  const hasChanged = !fresh.body.isEqualNode(latestBody);
  if (hasChanged) changedAt = performance.now();
  latestBody = fresh.body;
  document.title = fresh.title;
  show();
  if (hasChanged || !isPending()) await loadParts();
}

// The longer something has been pending, the less often it is looked at. Coming back to the tab ends the pause.
function pause(tookMilliseconds) {
  const wanted = isPending() ? (performance.now() - changedAt) / 10 : Infinity;
  const usual = Math.min(Math.max(wanted, SHORTEST_PAUSE_MILLISECONDS), LONGEST_PAUSE_MILLISECONDS);
  return new Promise((resolve) => {
    setTimeout(resolve, Math.max(usual, REST_FACTOR * tookMilliseconds));
    document.onvisibilitychange = resolve;
  });
}

export function loadOnRequest(part) {
  requested.add(part.dataset.load);
  loadPart(part.dataset.load);
}

export async function keepCurrent() {
  await loadParts();
  for (let took = 0; isPending() || !("still" in document.body.dataset); ) {
    await pause(took);
    const start = performance.now();
    if (!document.hidden && !isSending()) await refresh();
    took = performance.now() - start;
  }
}
