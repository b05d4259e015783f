// The ways to colour the graph. Each also says its meaning in words, on every box that it colours.
// A colouring is {marks, caption(item), tone(item, drawn), legend(drawn)}; `drawn` are the closed boxes.

import { html } from "./elements.js";
import { leavesOf } from "./tree.js";
import { exact, formatBytes, formatCount } from "./words.js";

const HEAT_STEPS = [1, 2, 3, 4];

// The gravest first.
export const KINDS = {
  blocks: { sign: "✕", word: "unsupported", tone: "bad" },
  falls_back: { sign: "✕", word: "on the CPU", tone: "bad" },
  unknown: { sign: "?", word: "unknown", tone: "plain" },
  warning: { sign: "!", word: "with a warning", tone: "warn" },
  removed: { sign: "−", word: "removed", tone: "bad" },
  added: { sign: "+", word: "added", tone: "good" },
  changed: { sign: "~", word: "changed", tone: "warn" },
  weights: { sign: "Δ", word: "with changed weights", tone: "violet" },
};

const swatch = (tone) => html("span", { class: `swatch ${tone}` });

function remembered(compute) {
  const known = new WeakMap();
  return (item) => known.get(item) ?? known.set(item, compute(item)).get(item);
}

function byAmount(field, show, unknown) {
  const total = remembered((item) => {
    const sum = { amount: 0, complete: true };
    for (const { vertex } of leavesOf(item)) {
      sum.amount += vertex[field] ?? 0;
      sum.complete &&= !unknown || vertex.complete;
    }
    return sum;
  });
  const largest = remembered((drawn) => drawn.reduce((most, item) => Math.max(most, total(item).amount), 0));
  return {
    marks: new Map(),
    caption(item) {
      const { amount, complete } = total(item);
      if (!amount) return complete ? "" : unknown;
      return (complete ? "" : "≥ ") + show(amount);
    },
    tone(item, drawn) {
      const { amount } = total(item);
      return amount ? `heat heat-${Math.ceil(HEAT_STEPS.length * Math.sqrt(amount / largest(drawn)))}` : "";
    },
    legend(drawn) {
      if (!largest(drawn)) return [];
      return [html("div", {}, "0", ...HEAT_STEPS.map((step) => swatch(`heat heat-${step}`)), show(largest(drawn)))];
    },
  };
}

// `marks` maps a node's id to {kind, notes}.
function byMarks(marks, remark) {
  const tally = (ids) => {
    const counts = {};
    for (const id of ids) if (marks.has(id)) counts[marks.get(id).kind] = (counts[marks.get(id).kind] ?? 0) + 1;
    return Object.keys(KINDS).filter((kind) => counts[kind]).map((kind) => ({ ...KINDS[kind], count: exact(counts[kind]) }));
  };
  const within = remembered((item) => tally(Array.from(leavesOf(item), (leaf) => leaf.vertex.id)));
  return {
    marks,
    caption(item) {
      const kinds = within(item);
      if (item.vertex) return kinds.map(({ sign, word }) => `${sign} ${word}`).join();
      return kinds.map(({ sign, count, word }) => (kinds.length > 1 ? sign + count : `${sign} ${count} ${word}`)).join("  ");
    },
    tone: (item) => (within(item).length ? `marked ${within(item)[0].tone}` : ""),
    legend: () => [
      ...tally(marks.keys()).map(({ sign, count, word, tone }) => html("div", {}, swatch(`marked ${tone}`), `${sign} ${count} ${word}`)),
      ...(remark ? [html("p", {}, remark)] : []),
    ],
  };
}

export const byMacs = () => byAmount("macs", (amount) => `${formatCount(amount)} MACs`, "MACs unknown");
export const byBytes = () => byAmount("bytes", formatBytes);

export function byChange(listed) {
  const marks = new Map(Object.entries(listed).map(([id, [kind, notes]]) => [Number(id), { kind, notes }]));
  return byMarks(marks, marks.size ? "" : "No node of this side differs.");
}

export function bySupport({ issues, message, basis }) {
  const marks = new Map();
  // The gravest issue comes first, and so has the last word.
  for (const issue of issues.toReversed()) for (const id of issue.node_ids) marks.set(id, { kind: issue.effect });
  return byMarks(marks, `${message} Its facts are ${basis}.`);
}
