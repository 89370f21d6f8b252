// One comparison's page: its finding, the causes, and each verdict with its interval and its pairs.

import { growingTable } from "./address.js";
import { findingLines, sideNames } from "./comparisons.js";
import { unpacked } from "./data.js";
import { cells, distinct, el, facts, folded, heading, joined, section, svg, table } from "./dom.js";
import { marker } from "./drawing.js";
import { phaseTable } from "./run.js";
import { extent, scale } from "./scales.js";
import {
  amount,
  arrows,
  badge,
  capitalised,
  changeList,
  counted,
  flagNotes,
  metricTitle,
  moment,
  percent,
  verdictBadge,
} from "./words.js";

const PLOT_WIDTH = 240;
const RATIO_TICKS = [1.02, 1.05, 1.1, 1.2, 1.5, 2, 5, 10, 100].flatMap((ratio) => [
  ratio,
  ratio < 2 ? 2 - ratio : 1 / ratio,
]);
const TICK_ROOM = 42; // pixels

function pairsOf(verdict) {
  const [base, head] = verdict.pairs.map(unpacked);
  return base.map((value, index) => ({ base: value, head: head[index], ratio: head[index] / value }));
}

/** All rows share one scale. What lies beyond it is drawn at its edge. */
function ratioScale(verdicts) {
  const [low, high] = extent([0.95, 1.05, ...verdicts.flatMap((verdict) => verdict.ratio ?? [])]);
  const margin = (high / low) ** 0.25;
  const toPixel = scale([low / margin, high * margin], [0, PLOT_WIDTH], true);
  const ticks = [];
  for (const ratio of [1, ...RATIO_TICKS]) {
    const others = [-TICK_ROOM / 2, PLOT_WIDTH + TICK_ROOM / 2, ...ticks.map(toPixel)];
    const isInside = ratio > low / margin && ratio < high * margin;
    if (isInside && others.every((other) => Math.abs(other - toPixel(ratio)) >= TICK_ROOM)) ticks.push(ratio);
  }
  return Object.assign((ratio) => Math.max(3, Math.min(PLOT_WIDTH - 3, toPixel(ratio))), { ticks });
}

function intervalPlot(verdict, pairs, x) {
  const ends = verdict.interval?.map(x);
  const tick = (ratio) => svg("text", { x: x(ratio), y: 41 }, percent(ratio).replace(".0%", "%").replace("+0%", "0%"));
  return svg(
    "svg",
    { class: `interval ${verdict.tone}`, width: PLOT_WIDTH, height: 43, "aria-hidden": "true" },
    svg("path", { class: "grid", d: `M0 28H${PLOT_WIDTH}${x.ticks.map((ratio) => `M${x(ratio)} 28v3`).join("")}` }),
    svg("path", { class: "rule", d: `M${x(1)} 0V28` }),
    x.ticks.map(tick),
    pairs.map(({ ratio }) => ratio > 0 && marker("dot", x(ratio), 21, "var(--quiet)")),
    ends && svg("path", { class: "range", d: `M${ends[0]} 9H${ends[1]}` }),
    svg("path", { class: "estimate", d: `M${x(verdict.ratio)} 2v14` }),
  );
}

/** A flag is spelt out only in the first row of its case. */
function comparedRow(verdict, index, isFirstOfCase, x) {
  const pairs = pairsOf(verdict);
  const row = (pair, number) =>
    cells(`${number + 1}`, amount(pair.base, verdict.unit), amount(pair.head, verdict.unit), percent(pair.ratio));
  const each = table(null, ["Pair", "Base", "Head", "Change"], pairs.map(row));
  const metric = verdict.metric && `: ${metricTitle(verdict)}`;
  const flags = verdict.flags.map(([name]) => badge(name, "warn"));
  const range = verdict.range || `no interval from ${counted(pairs.length, "pair")}`;
  return cells(
    [
      joined([[el("b", {}, verdict.title), metric], verdictBadge(verdict), ...(isFirstOfCase ? [] : flags)], " "),
      el("p.quiet", {}, verdict.reason),
      isFirstOfCase && flagNotes(verdict.flags),
      pairs.length && folded(`pairs-${index}`, counted(pairs.length, "pair"), each),
    ],
    [el(`b.${verdict.tone}`, {}, verdict.change), el("p.quiet", {}, verdict.levels)],
    verdict.ratio && [intervalPlot(verdict, pairs, x), el("p.quiet", {}, range)],
  );
}

function causeCard({ title, causes, remarks, phases, functions }, index) {
  const items = causes.map((text) => el("li", {}, arrows(text)));
  const differences = functions.map(({ name, file, diff }, number) =>
    folded(`diff-${index}-${number}`, `What changed in ${joined([name, file], " of ").join("")}`, el("pre", {}, diff)),
  );
  return el(
    "div.card",
    {},
    el("h3", {}, title),
    el("ol", {}, items),
    remarks.map((text) => el("p.quiet", {}, text)),
    phaseTable(["Base", "Head"], phases),
    differences,
  );
}

function comparisonResults({ verdicts, causes, caveats }) {
  const x = ratioScale(verdicts);
  const hint = "The upright stroke is the change, the bar its interval, and each dot one pair of processes.";
  const rows = growingTable("compared", ["Series", "Change", "Interval"], verdicts, (verdict, index) =>
    comparedRow(verdict, index, verdicts.find(({ title }) => title === verdict.title) === verdict, x),
  );
  return [
    caveats.map((text) => el("p.notice", {}, text)),
    causes.length && section("Causes", el("div.stack", { id: "causes" }, causes.map(causeCard))),
    section("Verdicts", rows, el("p.hint", {}, hint)),
  ];
}

export function comparisonView(one) {
  const [base, head] = one.sides.map(({ about, hardware, id }, number) =>
    joined(distinct([one.names?.[number], about, ...(one.peculiar?.[number] ?? []), hardware, id])),
  );
  const packages = one.packages?.length && changeList("differ", one.packages, 8);
  const command = el("code", {}, `nightbench explain --base ${one.sides[0].id} --head ${one.id}`);
  return [
    el("p.eyebrow", {}, joined([`Comparison of ${sideNames(one)}`, moment(one.time)])),
    heading(capitalised(one.finding ?? "an earlier comparison")),
    el("div.finding", {}, findingLines(one)),
    el("div.card", {}, facts(Object.entries({ base, head, packages }))),
    one.bisection && section("What bisect found", el("pre", {}, arrows(one.bisection))),
    one.verdicts
      ? comparisonResults(one)
      : el("p.notice", {}, "The report holds the results of the newest comparisons only. For this one, run ", command),
  ];
}
