// The comparisons: their list, and each one's page with its causes, intervals and pairs.

import { growingTable, link } from "./address.js";
import { report, unpacked } from "./data.js";
import { cells, el, facts, folded, heading, joined, section, svg, table } from "./dom.js";
import { marker } from "./drawing.js";
import { extent, scale } from "./scales.js";
import { amount, arrows, counted, fromTo, moment, percent, toneOf, verdictBadge } from "./words.js";

const PLOT_WIDTH = 220;

function sideName({ env, variant, sha }) {
  return [env, !["base", "head"].includes(variant) && variant, sha && `at ${sha.slice(0, 7)}`]
    .filter(Boolean)
    .join(" ");
}

function comparisonTitle({ sides }) {
  return sides.map(sideName).join(" → ");
}

export function comparisonList() {
  const row = (one) => cells(link({ comparison: one.id }, comparisonTitle(one)), moment(one.time), one.tally);
  return growingTable("comparisons", ["Base → head", "Measured", "Verdicts"], report.comparisons, row, 10);
}

function pairsOf(verdict) {
  const [base, head] = verdict.pairs.map(unpacked);
  return base.map((value, index) => ({ base: value, head: head[index], ratio: head[index] / value }));
}

/** All rows share one scale. What lies beyond it is drawn at its edge. */
function ratioScale(verdicts) {
  const [low, high] = extent([0.95, 1.05, ...verdicts.flatMap((verdict) => verdict.ratio ?? [])]);
  const margin = (high / low) ** 0.35;
  const toPixel = scale([low / margin, high * margin], [0, PLOT_WIDTH], true);
  return (ratio) => Math.max(3, Math.min(PLOT_WIDTH - 3, toPixel(ratio)));
}

function intervalPlot(verdict, pairs, x) {
  const ends = verdict.interval?.map(x);
  return svg(
    "svg",
    { class: `interval ${toneOf(verdict)}`, width: PLOT_WIDTH, height: 30, "aria-hidden": "true" },
    svg("path", { class: "rule", d: `M${x(1)} 0V30` }),
    pairs.map(({ ratio }) => ratio > 0 && marker("dot", x(ratio), 22, "var(--quiet)")),
    ends && svg("path", { class: "range", d: `M${ends[0]} 10H${ends[1]}` }),
    verdict.ratio && marker("estimate", x(verdict.ratio), 10, "currentColor"),
  );
}

function comparedRow(verdict, index, x) {
  const pairs = pairsOf(verdict);
  const row = (pair, number) =>
    cells(`${number + 1}`, amount(pair.base, verdict.unit), amount(pair.head, verdict.unit), percent(pair.ratio));
  const more = folded(
    `pairs-${index}`,
    pairs.length ? counted(pairs.length, "pair") : "Why",
    el("p", {}, verdict.reason),
    verdict.flags.map(([name, text]) => el("p.warn", {}, `${name}: ${text}`)),
    pairs.length && table(null, ["Pair", "Base", "Head", "Change"], pairs.map(row)),
  );
  return cells(
    [el("b", {}, verdict.title, verdict.metric && `: ${verdict.metric}`), " ", verdictBadge(verdict), more],
    [el("b", {}, percent(verdict.ratio)), el("p.quiet", {}, fromTo(verdict))],
    [intervalPlot(verdict, pairs, x), el("p.quiet", {}, verdict.interval?.map(percent).join(" to "))],
  );
}

function causeCard({ title, causes, remarks }) {
  const list = el(
    "ol",
    {},
    causes.map((text) => el("li", {}, arrows(text))),
  );
  return el(
    "div.card",
    {},
    el("h3", {}, title),
    list,
    remarks.map((text) => el("p.quiet", {}, text)),
  );
}

function comparisonResults({ verdicts, causes }) {
  const x = ratioScale(verdicts);
  const hint =
    "The bar is the interval of the change, and the dashed line is no change. Each dot is one pair of processes.";
  const rows = growingTable("compared", ["Series", "Change", "Interval"], verdicts, (verdict, index) =>
    comparedRow(verdict, index, x),
  );
  return [
    causes.length && section("Causes", el("div.stack", { id: "causes" }, causes.map(causeCard))),
    section("Verdicts", rows, el("p.hint", {}, hint)),
  ];
}

export function comparisonView(one) {
  const [base, head] = one.sides.map((side, number) =>
    joined([sideName(side), one.peculiar?.[number], side.hardware, side.id]),
  );
  const command = el("code", {}, `nightbench explain --base ${one.sides[0].id} --head ${one.id}`);
  return [
    el("p.eyebrow", {}, `Comparison · ${moment(one.time)}`),
    heading(comparisonTitle(one)),
    el(
      "div.card",
      {},
      facts([
        ["verdicts", one.tally],
        ["base", base],
        ["head", head],
        ["packages", one.packages && arrows(one.packages)],
      ]),
    ),
    one.verdicts
      ? comparisonResults(one)
      : el("p.notice", {}, "The report holds the results of the newest comparisons only. For this one, run ", command),
  ];
}
