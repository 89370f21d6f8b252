// A sweep: a suite's newest values over one of its parameters, with a line for each choice of the others.

import { choices, link } from "./address.js";
import { chartWithReadout, legendEntry } from "./chart.js";
import { hasFailed, metricsOf, ownPoints, report, seriesOf } from "./data.js";
import { cells, distinct, el, groupedBy, heading, section, table } from "./dom.js";
import { extent, numberTicks } from "./scales.js";
import { amount, counted, dayOf, metricTitle } from "./words.js";

const ONE_NIGHT = 6 * 3600;
// The first that a suite has is taken.
const THROUGHPUTS = [/^(output[_ ])?throughput$/i, /throughput/i, /\b(tok(en)?s?|req(uest)?s?)(\/| per )s|\b[qr]ps\b/i];
const LATENCIES = [/^(time per token|median_tpot_ms)$/, /latency|ttft|tpot|itl|time (to|per) |\bp\d\d/i];

function casesOf(suite) {
  return report.cases.filter((one) => one.suite === suite);
}

function parameter(one, name) {
  return one.params.find(([key]) => key === name)?.[1];
}

function valuesOf(cases, name) {
  return distinct(cases.flatMap((one) => parameter(one, name) ?? []));
}

function areNumbers(texts) {
  return texts.every((text) => text.trim() && Number.isFinite(Number(text)));
}

/** A load generator writes `inf` for a rate without a limit. */
function areLevels(texts) {
  return areNumbers(texts.filter((text) => text !== "inf"));
}

function inOrder(texts) {
  const level = (text) => (text === "inf" ? Infinity : Number(text));
  return texts.toSorted(
    areLevels(texts) ? (a, b) => level(a) - level(b) : (a, b) => a.localeCompare(b, "en", { numeric: true }),
  );
}

function varying(cases) {
  const names = distinct(cases.flatMap((one) => one.params.map(([name]) => name)));
  return names.filter((name) => valuesOf(cases, name).length > 1);
}

/** The parameters that a suite can be drawn over: numbers first, and the one with the most values before the others. */
export function sweepAxes(suite) {
  const cases = casesOf(suite);
  const axes = varying(cases).map((name) => ({ name, values: valuesOf(cases, name) }));
  const drawable = axes.filter(({ values }) => areLevels(values) || axes.length > 1);
  drawable.sort((a, b) => areLevels(b.values) - areLevels(a.values) || b.values.length - a.values.length);
  return drawable.map(({ name }) => name);
}

export function isInSweep(one) {
  return sweepAxes(one.suite).some((axis) => parameter(one, axis) !== undefined);
}

export function sweepList() {
  const entries = distinct(report.cases.map((one) => one.suite)).flatMap((suite) => {
    const [axis] = sweepAxes(suite);
    const about = el(
      "p.quiet",
      {},
      `${counted(casesOf(suite).filter((one) => parameter(one, axis) !== undefined).length, "case")} over ${axis}`,
    );
    return axis === undefined ? [] : el("li.card", {}, el("h3", {}, link({ sweep: suite }, suite)), about);
  });
  return entries.length && el("ul.tiles", {}, entries);
}

/** Of the suite's newest night only, so that no line mixes the builds of different nights. */
function newestPoints(cases, setting, metric) {
  const points = cases.flatMap((one) => {
    const line = one.lines.findLast((each) => each.setting === setting);
    return line ? { one, series: seriesOf(line, metric), ...ownPoints(line, metric).at(-1) } : [];
  });
  const mainline = points.filter((point) => point.run.line === null);
  const candidates = mainline.length ? mainline : points;
  const [, latest] = extent(candidates.map((point) => point.run.time));
  return candidates.filter(
    (point) => latest - point.run.time < ONE_NIGHT && (point.value !== null || hasFailed(point)),
  );
}

/** A parameter that only follows the axis, as N may follow M, makes no lines of its own. */
function sweepLines(points, axis) {
  const cases = points.map((point) => point.one);
  const atOnePlace = [...groupedBy(cases, (one) => parameter(one, axis)).values()];
  const others = varying(cases).filter((name) =>
    atOnePlace.some((group) => distinct(group.map((one) => parameter(one, name))).length > 1),
  );
  const byParameters = ({ one }) => others.map((name) => `${name}=${parameter(one, name) ?? "none"}`).join(", ");
  const areDistinct = distinct(points.map((point) => `${point.x} ${byParameters(point)}`)).length === points.length;
  const byName = ({ one }) => one.name.replace(`${axis}=${parameter(one, axis)}`, `${axis}=*`);
  const groups = groupedBy(points, areDistinct ? byParameters : byName);
  return [...groups].map(([name, own], colour) => ({
    name: name || cases[0].suite,
    colour,
    points: own.sort((a, b) => a.x - b.x),
  }));
}

function levelsOf(points, axis) {
  return inOrder(
    valuesOf(
      points.map((point) => point.one),
      axis,
    ),
  );
}

function legendOf(lines) {
  return el(
    "p.legend",
    {},
    lines.map((line) => legendEntry(line.name, line.colour)),
  );
}

function firstMatching(series, patterns) {
  const fits = (pattern, one) =>
    pattern.test(one.metric.replaceAll("_", " ")) || pattern.test(one.metric) || pattern.test(one.unit);
  return patterns.flatMap((pattern) => series.filter((one) => fits(pattern, one)))[0];
}

/** What each load costs in latency, and brings in throughput. The chosen metric is drawn if it is a latency. */
function latencyChart(cases, setting, axis, chosen) {
  const series = cases
    .flatMap((one) => one.lines.filter((line) => line.setting === setting))
    .flatMap((line) => line.series);
  const costs = series.filter((one) => one.better !== "higher");
  const rate = firstMatching(
    series.filter((one) => one.better === "higher"),
    THROUGHPUTS,
  );
  const latency =
    firstMatching(
      costs.filter((one) => one.metric === chosen),
      LATENCIES,
    ) ?? firstMatching(costs, LATENCIES);
  if (!(rate && latency)) return null;
  const measured = ({ metric, unit }) =>
    newestPoints(cases, setting, metric).filter((point) => point.value !== null && point.series.unit === unit);
  const rates = new Map(measured(rate).map((point) => [point.one, point.value]));
  const found = measured(latency).filter((point) => rates.has(point.one));
  if (found.length < 2) return null;
  const levels = levelsOf(found, axis);
  const byLevel = found.map((point) => ({ ...point, x: levels.indexOf(parameter(point.one, axis)), y: point.value }));
  const lines = sweepLines(byLevel, axis).map((line) => ({
    ...line,
    points: line.points.map((point) => ({
      ...point,
      x: rates.get(point.one),
      mark: point.flags.length ? "flagged" : "dot",
    })),
  }));
  const title = [latency, rate].map(({ metric, unit }) => metricTitle({ metric, unit })).join(" against ");
  const describe = ({ one, x, y }) => `${one.title}: ${amount(y, latency.unit)} at ${amount(x, rate.unit)}`;
  const options = { id: "latency", title, lines, range: [0, 1.05 * Math.max(...rates.values())], ticks: numberTicks };
  const caption = el("span.quiet", {}, `a point for each ${axis}, on ${dayOf(found[0].run)}`);
  return el(
    "div.card.above",
    {},
    el("div.toolbar", {}, el("h2", {}, title), caption),
    chartWithReadout(options, describe),
    legendOf(lines),
  );
}

function sweepChart(found, axis, address) {
  const texts = levelsOf(found, axis);
  const isNumeric = areNumbers(texts);
  const ticks = texts.map((text, index) => [isNumeric ? Number(text) : index, text]);
  const points = found.map((point) => {
    const mark = hasFailed(point) ? "failed" : point.flags.length ? "flagged" : undefined;
    return { ...point, x: ticks[texts.indexOf(parameter(point.one, axis))][0], y: point.value, mark };
  });
  const lines = sweepLines(points, axis);
  const about = points.find((point) => point.series)?.series;
  const title = about ? metricTitle(about) : "Runs";
  const shown = (point) => [
    point.value === null ? point.status : amount(point.value, point.series.unit),
    point.flags.map(([name]) => ` (${name})`),
  ];
  const isLog = isNumeric && ticks[0][0] > 0 && ticks.at(-1)[0] >= 8 * ticks[0][0];
  const fits = (point) => point.value === null || point.series.unit === about.unit;
  const drawn = lines.map((line) => ({ ...line, points: line.points.filter(fits) }));
  const options = { id: "sweep", title, lines: drawn, isLog, ticks: () => ticks };
  const describe = (point) => [`${point.one.title}: `, shown(point)];
  const rows = ticks.map(([x, text]) => {
    const across = lines.map((line) => line.points.find((point) => point.x === x));
    return cells(text, ...across.map((point) => point && link({ ...address, case: point.one.id }, shown(point))));
  });
  const { run } = points[0];
  const caption = el("span.quiet", {}, `over ${axis}, on ${dayOf(run)}`, run.line && ` (${run.line})`);
  return [
    el(
      "div.card",
      {},
      el("div.toolbar", {}, el("h2", {}, title), caption),
      chartWithReadout(options, describe),
      legendOf(lines),
    ),
    !points.every(fits) && el("p.notice", {}, "Values in another unit are in the table only."),
    section("Values", table("values", [axis, ...lines.map((line) => line.name)], rows)),
  ];
}

export function sweepView(suite, state) {
  const [cases, axes] = [casesOf(suite), sweepAxes(suite)];
  const lines = cases.flatMap((one) => one.lines);
  const metrics = metricsOf(lines);
  const settings = distinct(lines.map((line) => line.setting)).sort((a, b) => a - b);
  const metric = metrics.includes(state.metric) ? state.metric : metrics[0];
  const axis = axes.includes(state.over) ? state.over : axes[0];
  const setting = settings.find((number) => report.settings[number].id === state.env) ?? settings[0];
  const swept = cases.filter((one) => parameter(one, axis) !== undefined);
  const points = newestPoints(swept, setting, metric);
  const environments = settings.map((number) => [report.settings[number].name, { env: report.settings[number].id }]);
  return [
    el("p.eyebrow", {}, "Sweep"),
    heading(suite),
    el(
      "div.controls",
      {},
      choices("environment", environments, settings.indexOf(setting)),
      metrics.length > 1 &&
        choices(
          "metric",
          metrics.map((name) => [name, { metric: name }]),
          metrics.indexOf(metric),
        ),
      axes.length > 1 &&
        choices(
          "parameter",
          axes.map((name) => [`over ${name}`, { over: name }]),
          axes.indexOf(axis),
        ),
    ),
    latencyChart(swept, setting, axis, metric),
    points.length
      ? sweepChart(points, axis, { metric, env: report.settings[setting].id })
      : el("p.card.quiet", {}, "The newest run has no value of this."),
  ];
}
