// The panel beside the graph. The server describes a node; this adds what only the page knows.

import { getText } from "../requests.js";
import { KINDS } from "./colouring.js";
import { html } from "./elements.js";
import { exact } from "./words.js";

const MOST_NEIGHBOURS = 20;

export class Details {
  #panel;
  #body;
  #address;
  #model;
  #latest = null;

  constructor(panel, address, model, showVertex) {
    this.#panel = panel;
    this.#body = panel.querySelector(".body");
    this.#address = address;
    this.#model = model;
    panel.addEventListener("click", (event) => {
      const link = event.target.closest("[data-vertex]");
      if (!link || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      showVertex(model.vertices[link.dataset.vertex]);
    });
  }

  async show(vertex, mark, target) {
    const request = (this.#latest = {});
    this.#panel.hidden = !vertex;
    if (!vertex) return;
    const content = await this.#describe(vertex, target).catch((error) => html("p", { class: "message" }, error.message));
    if (request !== this.#latest) return;
    if (mark?.notes) content.querySelector("[data-notes]")?.prepend(callout(mark));
    const sources = vertex.port ? vertex.sources.map((id) => this.#model.vertices[id]) : [];
    this.#body.replaceChildren(content, ...neighbours("Comes from", sources), ...neighbours("Read by", vertex.readers));
    this.#panel.scrollTop = 0;
  }

  async #describe(vertex, target) {
    if (vertex.port) {
      const lines = [html("p", { class: "name muted" }, vertex.name), html("code", { class: "strong" }, vertex.type)];
      return html("div", {}, html("h2", {}, vertex.port), ...lines);
    }
    const query = new URLSearchParams({ id: vertex.id, target: target ?? "" });
    // Our own template, escaped by the server.
    return Object.assign(html("div", {}), { innerHTML: await getText(`${this.#address}?${query}`) });
  }
}

function callout({ kind, notes }) {
  const { sign, word, tone } = KINDS[kind];
  const badge = html("span", { class: `badge ${tone}` }, `${sign} ${word}`);
  return html("div", { class: "callout" }, badge, ...notes.map((note) => html("p", { class: "name" }, note)));
}

function neighbours(title, vertices) {
  if (!vertices.length) return [];
  const rows = vertices.slice(0, MOST_NEIGHBOURS).map(({ id, name, opType, port }) => {
    const address = new URL(location.href);
    address.searchParams.set("node", id);
    return html("li", {}, `${opType ?? port} `, html("a", { class: "name", href: address, "data-vertex": id }, name || `#${id}`));
  });
  const more = vertices.length - rows.length;
  return [html("h3", {}, title), html("ul", { class: "values" }, ...rows, more && html("li", { class: "muted" }, `and ${exact(more)} more`))];
}
