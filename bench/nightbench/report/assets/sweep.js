// One sweep's page: the chart over its axis, the table of values and, for a server, latency against throughput.

import { choices, link, metricChoices } from "./address.js";
import { chartWithReadout, legendEntry } from "./chart.js";
import { hasFailed, metricsOf, report } from "./data.js";
import { cells, distinct, el, groupedBy, heading, joined, section, table } from "./dom.js";
import { numberTicks } from "./scales.js";
import {
  areNumbers,
  baselineOf,
  buildOf,
  casesOf,
  levelsOf,
  parameter,
  sweepAxes,
  sweepLines,
  sweepPoints,
  sweepRuns,
} from "./sweeps.js";
import { amount, counted, dayOf, metricTitle, moment, shortSha } from "./words.js";

const RUNS_ON_OFFER = 4;
// The first that a suite has is taken.
const THROUGHPUTS = [/^(output[_ ])?throughput$/i, /throughput/i, /\b(tok(en)?s?|req(uest)?s?)(\/| per )s|\b[qr]ps\b/i];
const LATENCIES = [/^(time per token|median_tpot_ms)$/, /latency|ttft|tpot|itl|time (to|per) |\bp\d\d/i];

function runName(run) {
  return [run.time === null ? dayOf(run) : moment(run.time), run.line, run.sha && `at ${shortSha(run.sha)}`]
    .filter(Boolean)
    .join(" ");
}

function chartCard(options, describe, lines) {
  const legend = lines.map((line) => legendEntry(line.name, line.colour));
  const drawn = chartWithReadout(options, describe);
  return el("div.card.above", {}, el("h2", {}, options.title), drawn, el("p.legend", {}, legend));
}

function firstMatching(series, patterns) {
  const fits = (pattern, one) =>
    pattern.test(one.metric.replaceAll("_", " ")) || pattern.test(one.metric) || pattern.test(one.unit);
  return patterns.flatMap((pattern) => series.filter((one) => fits(pattern, one)))[0];
}

/** What each load costs in latency, and brings in throughput. The chosen metric is drawn if it is a latency. */
function latencyChart(pointsOf, axis, chosen) {
  const series = pointsOf(chosen).flatMap(({ line }) => line.series);
  const [gains, costs] = [true, false].map((isGain) => series.filter((one) => (one.better === "higher") === isGain));
  const asked = costs.filter((one) => one.metric === chosen);
  const rate = firstMatching(gains, THROUGHPUTS);
  const latency = firstMatching(asked, LATENCIES) ?? firstMatching(costs, LATENCIES);
  if (!(rate && latency)) return null;
  const measured = ({ metric, unit }) =>
    pointsOf(metric).filter((point) => !point.isOlder && point.value !== null && point.series.unit === unit);
  const rates = new Map(measured(rate).map((point) => [point.one, point.value]));
  const points = measured(latency)
    .filter((point) => rates.has(point.one))
    .map((point) => ({
      ...point,
      x: rates.get(point.one),
      y: point.value,
      mark: point.flags.length ? "flagged" : "dot",
    }));
  if (points.length < 2) return null;
  const [yTitle, xTitle] = [latency, rate].map(({ metric, unit }) => (unit ? `${metric} (${unit})` : metric));
  const [lines, range] = [sweepLines(points, axis), [0, 1.05 * Math.max(...rates.values())]];
  const options = { id: "latency", title: `${yTitle} against ${xTitle}`, unit: latency.unit, xTitle, lines, range };
  const describe = ({ one, x, y }) => `${one.title}: ${amount(y, latency.unit)} at ${amount(x, rate.unit)}`;
  return chartCard({ ...options, ticks: numberTicks }, describe, lines);
}

/** As in the terminal, with how often the baseline wins. */
function speedupSummary(speedups, baseline) {
  const values = speedups.filter((point) => !point.isOlder && point.value > 0).map((point) => point.value);
  if (!values.length) return null;
  const mean = Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);
  const what = values.length > 1 ? `The geometric mean of ${values.length} speedups` : "The speedup";
  const losses = values.filter((value) => value < 1).length;
  return el(
    "p.finding",
    { id: "speedup" },
    `${what} is `,
    el(`b.${mean < 1 ? "bad" : "good"}`, {}, `${mean.toFixed(3)}x`),
    losses && `: slower than ${baseline || "the baseline"} in ${losses} of ${counted(values.length, "case")}`,
  );
}

function markInSweep(point) {
  if (point.value === null) return hasFailed(point) ? "failed" : "skipped";
  return point.flags.length ? "flagged" : "dot";
}

function sweepChart(pointsOf, axis, address, run) {
  const [found, speedups] = [pointsOf(address.metric), pointsOf("speedup")];
  const [texts, baseline] = [levelsOf(found, axis), baselineOf(found)];
  const isBaseline = ({ one }) => baseline.length > 0 && baseline.every(([key, text]) => parameter(one, key) === text);
  const baselineName = baseline.map((pair) => pair.join("=")).join(", ");
  const isNumeric = areNumbers(texts);
  const ticks = texts.map((text, index) => [isNumeric ? Number(text) : index, text]);
  const placeOf = ({ one }) => ticks[texts.indexOf(parameter(one, axis))][0];
  const points = found.map((point) => ({ ...point, x: placeOf(point), y: point.value, mark: markInSweep(point) }));
  // Lines come from all cases, whichever have this metric, so that each keeps its name and colour.
  const lines = sweepLines(points, axis);
  const baselines = lines.filter((line) => line.points.every(isBaseline));
  for (const line of baselines) line.name += " (baseline)";
  const about = points.find((point) => point.series)?.series ?? { metric: "Runs" };
  const isSpeedup = about.metric === "speedup";
  const fits = (point) => (point.value === null ? point.status !== "ok" : point.series.unit === about.unit);
  const loose = !texts.every((text) => text === "inf" || areNumbers([text]));
  // No line joins two builds: it could show a crossover that neither has.
  const drawn = lines.flatMap((line) =>
    [...groupedBy(line.points.filter(fits), (point) => buildOf(point.run)).values()].map((own) => ({
      ...line,
      points: own,
      faint: own[0].isOlder,
      loose,
    })),
  );
  const shown = (point) => {
    const speedup = speedups.find(({ one }) => one === point.one).value;
    const lacking = isBaseline(point) && isSpeedup ? "baseline" : "–";
    const notes = [
      speedup && address.metric === "time" && `${speedup.toFixed(2)}x`,
      ...point.flags.map(([name]) => name),
      point.isOlder ? `older: ${runName(point.run)}` : dayOf(point.run) !== dayOf(run) && dayOf(point.run),
    ].filter(Boolean);
    const value =
      point.value === null ? (point.status === "ok" ? lacking : point.status) : amount(point.value, point.series.unit);
    return [value, notes.length && ` (${notes.join(", ")})`];
  };
  const rows = ticks.map(([x, text]) => {
    const across = lines.map((line) => line.points.find((point) => point.x === x));
    const cell = (point) => link({ ...address, case: point.one.id, run: point.run.id }, shown(point));
    return cells(text, ...across.map((point) => point && cell(point)));
  });
  const options = {
    id: "sweep",
    title: metricTitle(isSpeedup && baselineName ? { ...about, metric: `speedup over ${baselineName}` } : about),
    unit: about.unit,
    xTitle: axis,
    lines: drawn,
    range: isNumeric ? undefined : [-0.5, ticks.length - 0.5],
    level: isSpeedup && {
      y: 1,
      colour: baselines[0]?.colour ?? 7,
      label: `as fast as ${baselineName || "the baseline"}`,
    },
    isLog: isNumeric && ticks[0][0] > 0 && ticks.at(-1)[0] >= 8 * ticks[0][0],
    ticks: () => ticks,
  };
  const older = points.filter((point) => point.isOlder).length;
  const notices = [
    older &&
      `This build has not measured ${counted(older, "case")}. Their older values are faint, and not joined to it.`,
    points.some((point) => point.value !== null && !fits(point)) && "Values in another unit are in the table only.",
  ];
  return [
    speedupSummary(speedups, baselineName),
    chartCard(options, (point) => [`${point.one.title}: `, shown(point)], lines),
    notices.map((text) => text && el("p.notice", {}, text)),
    section("Values", table("values", [axis, ...lines.map((line) => line.name)], rows)),
  ];
}

/** The newest builds, and the default branch's newest. */
function runChoices(runs, chosen) {
  const offered = distinct([...runs.slice(0, RUNS_ON_OFFER), runs.find((run) => run.line === null) ?? chosen, chosen]);
  const options = offered.map((run) => [runName(run), { run: run.id }]);
  return offered.length > 1 && choices("build", options, offered.indexOf(chosen));
}

export function sweepView(suite, state) {
  const axes = sweepAxes(suite);
  const axis = axes.includes(state.over) ? state.over : axes[0];
  const cases = casesOf(suite).filter((one) => parameter(one, axis) !== undefined);
  const lines = cases.flatMap((one) => one.lines);
  const metrics = metricsOf(lines);
  const metric = metrics.includes(state.metric) ? state.metric : metrics[0];
  const settings = distinct(lines.map((line) => line.setting)).sort((a, b) => a - b);
  const newest = (number) => sweepRuns(cases, number).find((run) => run.chosen)?.time ?? 0;
  const setting =
    settings.find((number) => report.settings[number].id === state.env) ??
    settings.reduce((best, number) => (newest(number) > newest(best) ? number : best));
  const runs = sweepRuns(cases, setting);
  const run = runs.find(({ id }) => id === state.run) ?? runs[0];
  const pointsOf = (name) => sweepPoints(cases, setting, name, run);
  const environments = settings
    .map((number) => report.settings[number])
    .map(({ name, id }) => [name, { env: id, run: null }]);
  const parameters = axes.map((name) => [`over ${name}`, { over: name }]);
  return [
    el("p.eyebrow", {}, joined(["Sweep", report.settings[setting].name, runName(run)])),
    heading(suite),
    el(
      "div.controls",
      {},
      settings.length > 1 && choices("environment", environments, settings.indexOf(setting)),
      runChoices(runs, run),
      metricChoices(metrics, metric),
      axes.length > 1 && choices("parameter", parameters, axes.indexOf(axis)),
    ),
    latencyChart(pointsOf, axis, metric),
    sweepChart(pointsOf, axis, { metric, env: report.settings[setting].id }, run),
  ];
}
