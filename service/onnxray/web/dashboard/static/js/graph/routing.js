// The course of an edge's lines. Dagre gives a point at each end, in each row passed, and in each gap between rows.

import { entryOf, exitOf } from "./tree.js";

export const ROW_GAP = 30;
const MOST_SEPARATE = 4;
const JUNCTION = "+";
const HALF_GAP = ROW_GAP / 2;

// A value that many blocks read, such as an attention mask, runs down one trunk with a junction at each.
export function withTrunks(edges, boxes) {
  const bundle = ({ from, to, flows }) => (flows.size === 1 && boxes.get(to)?.item.children ? `${from} ${[...flows.keys()][0].id}` : "");
  return [...Map.groupBy(edges, bundle)].flatMap(([key, branches]) => {
    if (!key || branches.length <= MOST_SEPARATE) return branches;
    branches.sort((one, other) => boxes.get(one.to).item.first - boxes.get(other.to).item.first);
    const [vertex] = branches[0].flows.keys();
    const junction = (index) => (index < 0 ? branches[0].from : `${JUNCTION}${key} ${index}`);
    return branches.flatMap((branch, index) => {
      const readers = new Set(branches.slice(index).flatMap((later) => [...later.flows.get(vertex)]));
      const trunk = { from: junction(index - 1), to: junction(index), flows: new Map([[vertex, readers]]) };
      return [trunk, { ...branch, from: junction(index) }];
    });
  });
}

export const isJunction = (key) => key.startsWith(JUNCTION);

// An edge to or from an open group goes on through its gates, as one line for each value.
export function lines({ from, to, flows }, points, boxes, gates) {
  const [source, target] = [boxes.get(from), boxes.get(to)];
  const downward = points[0].y < points.at(-1).y;
  const found = new Map();
  for (const [vertex, readers] of flows) {
    const exit = downward && gateOf(source, exitOf(vertex));
    const entry = downward && gateOf(target, entryOf(vertex));
    const key = exit || entry ? vertex : "together";
    if (!found.has(key)) {
      const start = exit || gates.get(from) || (downward && anchor(source, points[1], source.height));
      const end = entry || gates.get(to) || (downward && anchor(target, points.at(-2), 0));
      const course = downward ? descent(start, points.slice(1, -1), end) : points;
      found.set(key, { points: course, flows: new Map(), ends: Boolean(target) && !entry });
    }
    found.get(key).flows.set(vertex, readers);
  }
  return [...found.values()];
}

function gateOf(box, key) {
  const gate = box?.gates?.get(key);
  return gate && { x: box.x + gate.x, y: box.y + gate.y };
}

// On the box's top or bottom, toward where the line goes.
function anchor(box, next, y) {
  const middle = box.x + box.width / 2;
  const reach = box.width / 2 - HALF_GAP;
  return { x: middle + Math.max(-reach, Math.min(reach, (next.x - middle) / 2)), y: box.y + y };
}

// Straight down through each row, however tall, and sideways only in the gaps. `inner` is gap, row, gap, ...
function descent(start, inner, end) {
  const course = [start];
  for (let index = 0; index < inner.length; index += 2) {
    const { y } = inner[index];
    const next = inner[index + 1] ?? end;
    course.push({ x: course.at(-1).x, y: y - HALF_GAP }, { x: next.x, y: y + HALF_GAP });
  }
  return [...course, end];
}
