// Wires the graph view to its controls and to the page's address.

import { getJson } from "../requests.js";
import { byBytes, byChange, byMacs, bySupport } from "./colouring.js";
import { Details } from "./details.js";
import { attachFinder } from "./finder.js";
import { readOutline } from "./tree.js";
import { GraphView } from "./view.js";
import { Viewport, ZOOM_STEP } from "./viewport.js";

const TARGET = "target:";

const graph = document.getElementById("graph");
const part = (selector) => graph.querySelector(selector);
const [canvas, scene, status] = [".canvas", ".scene", ".status"].map(part);
const [colour, constants] = ["[name=colour]", "[name=constants]"].map(part);
const chosenTarget = () => (colour.value.startsWith(TARGET) ? colour.value.slice(TARGET.length) : null);
const showError = (error) => (status.textContent = error.message);

async function loadColouring() {
  const target = chosenTarget();
  if (target) return bySupport(await getJson(`${graph.dataset.compatibility}/${encodeURIComponent(target)}`));
  if (colour.value === "changes") return byChange(JSON.parse(part("[data-marks]").textContent));
  return colour.value === "bytes" ? byBytes() : byMacs();
}

function writeAddress(view) {
  const address = new URL(location.href);
  const values = {
    module: null,
    target: chosenTarget(),
    colour: chosenTarget() || !colour.selectedIndex ? null : colour.value,
    constants: view.constants ? "1" : null,
    node: view.chosen?.id ?? null,
    open: view.openKeys().join("."),
  };
  for (const [name, value] of Object.entries(values)) {
    if (value === null) address.searchParams.delete(name);
    else address.searchParams.set(name, value);
  }
  history.replaceState(null, "", address);
}

function attachControls(view, viewport) {
  const actions = {
    in: () => viewport.zoom(ZOOM_STEP),
    out: () => viewport.zoom(1 / ZOOM_STEP),
    fit: () => view.fit(),
    collapse: () => view.collapse(),
    next: () => view.chooseNextMark(),
    close: () => view.choose(null),
  };
  graph.addEventListener("click", ({ target }) => {
    const box = target.closest(".box");
    if (box) view.activate(box.dataset.key);
    else actions[target.dataset.do]?.();
  });
  canvas.addEventListener("keydown", (event) => {
    const { key } = event.target.dataset;
    const activate = key && (() => view.activate(key));
    const action = { Enter: activate, " ": activate, Escape: actions.close, 0: actions.fit }[event.key];
    if (!action || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  });
  canvas.addEventListener("keyup", (event) => event.key === "Tab" && view.reveal(event.target.dataset.key));
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, select, textarea")) return;
    event.preventDefault();
    part("[name=find]").focus();
  });
  constants.addEventListener("change", () => {
    view.constants = constants.checked;
    view.refresh();
  });
  colour.addEventListener("change", async () => {
    const wanted = colour.value;
    const colouring = await loadColouring().catch((error) => void showError(error));
    if (!colouring || colour.value !== wanted) return;
    const sameNodes = !colouring.marks.size && !view.colouring.marks.size;
    status.textContent = "";
    view.colouring = colouring;
    if (sameNodes) view.render();
    else view.refresh();
  });
}

async function start() {
  const given = new URLSearchParams(location.search);
  const wanted = given.has("target") ? TARGET + given.get("target") : given.get("colour");
  colour.selectedIndex = Math.max(0, [...colour.options].findIndex((option) => option.value === wanted));
  constants.checked = given.has("constants");
  const [dagre, outline, colouring] = await Promise.all([import(graph.dataset.dagre), getJson(graph.dataset.outline), loadColouring()]);
  const model = readOutline(outline);
  const viewport = new Viewport(canvas, scene, { inScrollingPage: !document.body.matches(".filled") });
  const showVertex = (vertex) => view.choose(vertex);
  const details = new Details(part(".details"), graph.dataset.node, model, showVertex);
  let described = {};
  let started = false;
  const onChange = () => {
    const { chosen, colouring } = view;
    if (described.chosen !== chosen || described.colouring !== colouring) {
      details.show(chosen, colouring.marks.get(chosen?.id), chosenTarget());
    }
    described = { chosen, colouring };
    part("[data-do=next]").hidden = !colouring.marks.size;
    if (started) writeAddress(view);
  };
  const view = new GraphView({ model, dagre, scene, legend: part(".legend"), viewport, onChange });
  const chosen = /^\d+$/.test(given.get("node")) ? model.vertices[given.get("node")] : null;
  Object.assign(view, { colouring, constants: constants.checked, chosen: chosen ?? null });
  view.open = new Set(given.get("open")?.split("."));
  view.rebuild();
  if (!given.has("open") && !chosen) view.openAtFirst();
  view.render();
  view.frame();
  if (given.get("module")) view.showModule(given.get("module"));
  started = true;
  attachControls(view, viewport);
  attachFinder(part(".finder"), model, { showVertex, showModule: (path) => view.showModule(path) });
  status.textContent = "";
}

await start().catch(showError);
