// Turns placed boxes into SVG.

import { svg } from "./elements.js";
import { HEADER, INSET } from "./layout.js";

const MOST_NAMED_VALUES = 8;

// Gives the closed boxes' items, which the colours are scaled to.
export function draw(scene, boxes, colouring, chosen) {
  const all = [...boxes.values()];
  const closed = all.filter((box) => !box.boxes).map((box) => box.item);
  const frames = document.createDocumentFragment();
  const edges = svg("g", {});
  for (const box of all) {
    if (box.item.parent) frames.append(drawBox(box, box.boxes ? "open" : colouring.tone(box.item, closed), chosen));
    for (const edge of box.edges ?? []) edges.append(drawEdge(edge, chosen));
  }
  scene.replaceChildren(edges, frames);
  return closed;
}

function drawBox({ item, title, aside, caption, x, y, width, height, boxes }, tone, chosen) {
  const { vertex } = item;
  const kinds = ["box", tone, vertex?.port && "port", vertex?.folds && "folds", vertex && vertex === chosen && "chosen"];
  const rx = vertex?.port ? 14 : vertex ? 5 : 9;
  const fullName = vertex ? vertex.name || vertex.opType : (item.path ?? item.name);
  const attributes = {
    class: kinds.filter(Boolean).join(" "),
    transform: `translate(${x} ${y})`,
    tabindex: 0,
    role: "button",
    "data-key": item.key,
    "aria-label": [vertex?.opType, fullName, aside, caption].filter(Boolean).join(", "),
    ...(vertex ? {} : { "aria-expanded": Boolean(boxes) }),
  };
  return svg(
    "g",
    attributes,
    svg("title", {}, fullName),
    !vertex && !boxes && svg("rect", { x: 4, y: 4, width, height, rx }), // A second sheet: there is more inside.
    svg("rect", { class: "face", width, height, rx }),
    boxes && svg("rect", { class: "handle", width, height: HEADER }),
    svg("text", { x: INSET, y: 19 }, title, aside && svg("tspan", { class: "aside" }, `  ${aside}`)),
    caption && svg("text", { class: "caption", x: INSET, y: 35 }, caption),
  );
}

function drawEdge({ points, sources, targets }, chosen) {
  const values = [...sources].slice(0, MOST_NAMED_VALUES).map((vertex) => `${vertex.name || vertex.opType}: ${vertex.type}`);
  const lit = sources.has(chosen) || targets.has(chosen);
  return svg("path", { class: lit ? "edge chosen" : "edge", d: curve(points) }, svg("title", {}, values.join("\n")));
}

// Bends at each inner point, between the middles of its two sides.
function curve(points) {
  const at = ({ x, y }) => `${x.toFixed(1)} ${y.toFixed(1)}`;
  const middle = (one, other) => at({ x: (one.x + other.x) / 2, y: (one.y + other.y) / 2 });
  const bends = points.slice(1, -1).map((point, index) => `Q${at(point)} ${middle(point, points[index + 2])}`);
  return `M${at(points[0])}L${middle(points[0], points[1])}${bends.join("")}L${at(points.at(-1))}`;
}
