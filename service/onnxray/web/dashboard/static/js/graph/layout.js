// Places the boxes. Each open group is laid out by itself, so the cost follows what is open, not the model.
// A box is {item, title, aside, caption, x, y, width, height}; an open one also has `boxes` and `edges`.

import { leavesOf } from "./tree.js";
import { plural, shortened } from "./words.js";

export const HEADER = 30;
export const INSET = 12;
const HEIGHT = 44;
const PADDING = 16;
const LONGEST_TEXT = 36;

const ruler = document.createElement("canvas").getContext("2d");
const family = getComputedStyle(document.body).fontFamily;

function textWidth(text, font) {
  ruler.font = `${font} ${family}`;
  return ruler.measureText(text).width;
}

function words(item, isOpen, figure) {
  const { vertex } = item;
  const joined = (...parts) => parts.filter(Boolean).join(" · ");
  const cut = (text) => shortened(text, LONGEST_TEXT);
  if (vertex?.port) return { title: cut(vertex.name), aside: vertex.port.toLowerCase(), caption: cut(vertex.type) };
  if (vertex) {
    const shape = vertex.type.slice(vertex.type.search(/\[|unknown rank/));
    return { title: cut(vertex.opType), aside: shortened(item.scope, 24), caption: joined(cut(shape), figure) };
  }
  if (isOpen) return { title: `▾ ${cut(item.name)}`, aside: figure, caption: "" };
  item.size ??= [...leavesOf(item)].length;
  return { title: `▸ ${cut(item.name)}`, aside: "", caption: joined(plural(item.size, "node"), figure) };
}

export function layOut(dagre, root, open, colouring) {
  const boxes = new Map();

  function measure(item) {
    const isOpen = item === root || (Boolean(item.children) && open.has(item.key));
    const box = { item, x: 0, y: 0, height: HEIGHT, ...words(item, isOpen, colouring.caption(item)) };
    const heading = textWidth(box.title, "600 13px") + (box.aside ? textWidth(`  ${box.aside}`, "13px") : 0);
    box.width = Math.ceil(Math.max(72, heading, textWidth(box.caption, "600 11.5px"))) + 2 * INSET;
    boxes.set(item.key, box);
    if (isOpen) fill(dagre, box, item.children.map(measure));
    return box;
  }

  function settle(box, left, top) {
    Object.assign(box, { x: box.x + left, y: box.y + top });
    for (const inner of box.boxes ?? []) settle(inner, box.x, box.y);
    for (const edge of box.edges ?? []) edge.points = edge.points.map(({ x, y }) => ({ x: x + box.x, y: y + box.y }));
  }

  settle(measure(root), 0, 0);
  return boxes;
}

function fill(dagre, box, boxes) {
  const nodes = boxes.map(({ item, width, height }) => ({ v: item.key, width, height }));
  const edges = [...box.item.edges.values()].map((edge) => ({ v: edge.from.key, w: edge.to.key, edge }));
  if (nodes.length) dagre.layout(nodes, edges, { nodesep: 18, ranksep: 28, edgesep: 10 }, {});
  const corners = nodes.flatMap(({ x, y, width, height }) => [
    { x: x - width / 2, y: y - height / 2 },
    { x: x + width / 2, y: y + height / 2 },
  ]);
  const points = corners.concat(edges.flatMap((edge) => edge.points));
  const [left, right] = span(points.map((point) => point.x));
  const [top, bottom] = span(points.map((point) => point.y));
  box.width = Math.max(box.width, right - left + 2 * PADDING);
  box.height = HEADER + bottom - top + PADDING + 4;
  const moved = ({ x, y }) => ({ x: x + (box.width - right - left) / 2, y: y - top + HEADER + 4 });
  box.boxes = boxes.map((inner, index) => Object.assign(inner, moved(corners[2 * index])));
  box.edges = edges.map(({ edge, points }) => ({ ...edge, points: points.map(moved) }));
}

const span = (values) => (values.length ? [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b))) : [0, 0]);
