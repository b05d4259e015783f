// The search box: modules by path, nodes by name or operator, and a node by "#" and its id.

import { html } from "./elements.js";
import { exact, shortened } from "./words.js";

const MOST_RESULTS = 30;

export function attachFinder(finder, model, { showModule, showVertex }) {
  const input = finder.querySelector("input");
  const results = finder.querySelector(".results");

  function result(kind, name, show) {
    const button = html("button", { type: "button" }, kind, html("span", { class: "name muted" }, shortened(name, 52)));
    button.addEventListener("click", () => {
      results.hidden = true;
      show();
    });
    return button;
  }

  function search() {
    const text = input.value.trim().toLowerCase();
    results.hidden = !text;
    if (!text) return;
    const has = (name) => name?.toLowerCase().includes(text);
    const modules = model.groups.filter((group) => has(group.path) && !has(model.groups[group.parent].path));
    const isExact = (vertex) => [vertex.name, vertex.opType].some((each) => each?.toLowerCase() === text) || `#${vertex.id}` === text;
    const rank = (vertex) => (isExact(vertex) ? 0 : 2) + vertex.minor;
    const vertices = model.vertices.filter((vertex) => has(vertex.name) || has(vertex.opType) || `#${vertex.id}` === text);
    const shown = [
      ...modules.slice(0, MOST_RESULTS / 3).map(({ path }) => result("Module", path, () => showModule(path))),
      ...vertices
        .sort((one, other) => rank(one) - rank(other))
        .slice(0, MOST_RESULTS)
        .map((vertex) => result(vertex.opType ?? vertex.port, vertex.name || `#${vertex.id}`, () => showVertex(vertex))),
    ];
    const more = modules.length + vertices.length - shown.length;
    const remark = more ? `and ${exact(more)} more` : shown.length ? "" : "Nothing matches.";
    results.replaceChildren(...shown, remark && html("p", { class: "muted" }, remark));
  }

  input.addEventListener("input", search);
  input.addEventListener("focus", search);
  // Some browsers give a clicked button no focus, so the list would close before the click.
  results.addEventListener("mousedown", (event) => event.preventDefault());
  finder.addEventListener("focusout", (event) => (results.hidden ||= !finder.contains(event.relatedTarget)));
  finder.addEventListener("keydown", (event) => {
    const stops = [input, ...results.querySelectorAll("button")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) {
      event.preventDefault();
      stops[stops.indexOf(event.target) + step]?.focus();
    }
    if (event.key === "Enter" && event.target === input && !results.hidden) {
      event.preventDefault();
      stops[1]?.click();
    }
    if (event.key === "Escape") results.hidden = true;
  });
}
