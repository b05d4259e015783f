// Turns placed boxes into SVG.

import { svg } from "./elements.js";
import { HEADER, INSET } from "./layout.js";

const GROUP_RADIUS = 9;
const MOST_NAMED_VALUES = 8;

// Gives the closed boxes' items, which the colours are scaled to.
export function draw(scene, boxes, colouring, chosen) {
  const all = [...boxes.values()];
  const closed = all.filter((box) => !box.boxes).map((box) => box.item);
  const [grounds, edges, frames] = [1, 2, 3].map(() => svg("g", {}));
  for (const box of all) {
    if (box.item.parent) frames.append(drawBox(box, box.boxes ? `open ${stripe(box.item)}` : colouring.tone(box.item, closed), chosen));
    if (box.item.parent && box.boxes) grounds.append(drawGround(box));
    for (const edge of box.edges ?? []) edges.append(drawEdge(edge, chosen));
  }
  scene.replaceChildren(grounds, edges, frames);
  return closed;
}

const stripe = (item) => (item.depth % 2 ? "odd" : "even");

function drawGround({ item, x, y, width, height }) {
  return svg("rect", { class: `ground ${stripe(item)}`, x, y, width, height, rx: GROUP_RADIUS });
}

function drawBox({ item, title, aside, caption, x, y, width, height, boxes }, tone, chosen) {
  const { vertex } = item;
  const kinds = ["box", tone, vertex?.port && "port", vertex?.folds && "folds", vertex && vertex === chosen && "chosen"];
  const rx = vertex?.port ? 14 : vertex ? 5 : GROUP_RADIUS;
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

function drawEdge({ points, flows, ends }, chosen) {
  const values = [...flows.keys()].slice(0, MOST_NAMED_VALUES).map((vertex) => `${vertex.name || vertex.opType}: ${vertex.type}`);
  const lit = flows.has(chosen) || [...flows.values()].some((readers) => readers.has(chosen));
  return svg("path", { class: `edge ${lit ? "chosen" : ""} ${ends ? "ends" : ""}`, d: curve(points) }, svg("title", {}, values.join("\n")));
}

// Each step leaves and arrives upright, so that the whole is smooth.
function curve(points) {
  const at = (x, y) => `${x.toFixed(1)} ${y.toFixed(1)}`;
  const steps = points.slice(1).map(({ x, y }, index) => {
    const last = points[index];
    const middle = (last.y + y) / 2;
    return Math.hypot(x - last.x, y - last.y) < 1 ? "" : `C${at(last.x, middle)} ${at(x, middle)} ${at(x, y)}`;
  });
  return `M${at(points[0].x, points[0].y)}${steps.join("")}`;
}
