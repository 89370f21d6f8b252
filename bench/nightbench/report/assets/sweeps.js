// A sweep: a suite's values over one of its parameters, with a line for each choice of the others.

import { link } from "./address.js";
import { detailOf, hasFailed, pointsOf, report, seriesOf } from "./data.js";
import { distinct, el, groupedBy } from "./dom.js";
import { counted, dayOf } from "./words.js";

export function casesOf(suite) {
  return report.cases.filter((one) => one.suite === suite);
}

export function parameter(one, name) {
  return one.params.find(([key]) => key === name)?.[1];
}

function valuesOf(cases, name) {
  return distinct(cases.flatMap((one) => parameter(one, name) ?? []));
}

export function areNumbers(texts) {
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
  axes.sort((a, b) => areLevels(b.values) - areLevels(a.values) || b.values.length - a.values.length);
  return axes.map(({ name }) => name);
}

export function isInSweep(one) {
  return sweepAxes(one.suite).some((axis) => parameter(one, axis) !== undefined);
}

export function sweepList() {
  const tiles = distinct(report.cases.map((one) => one.suite)).flatMap((suite) => {
    const [axis] = sweepAxes(suite);
    const count = casesOf(suite).filter((one) => parameter(one, axis) !== undefined).length;
    const about = el("p.quiet", {}, `${counted(count, "case")} over ${axis}`);
    return axis === undefined ? [] : el("li.card.tile", {}, link({ sweep: suite }, el("h3", {}, suite), about));
  });
  return tiles.length && el("ul.tiles", {}, tiles);
}

/** Equal for runs of the same code and packages. Of another tool's results, only the day may be known. */
export function buildOf(run) {
  return `${run.line} ${run.build || dayOf(run)}`;
}

function linesIn(cases, setting) {
  return cases.flatMap((one) => one.lines.filter((line) => line.setting === setting).map((line) => ({ one, line })));
}

/** The newest run of each build that has measured these cases, the newest first, and those with a wrong date last. */
export function sweepRuns(cases, setting) {
  const axes = distinct(linesIn(cases, setting).map(({ line }) => line.axis));
  const runs = distinct(axes.flatMap((axis) => report.axes[axis]))
    .sort((a, b) => b - a)
    .map((number) => report.runs[number])
    .sort((a, b) => a.isMisdated - b.isMisdated);
  const chosen = runs.some((run) => run.chosen) ? runs.filter((run) => run.chosen) : runs;
  return [...groupedBy(chosen, buildOf).values()].map(([newest]) => newest);
}

/** Each case's newest point of the run's build. Where that lacks the case, an earlier point stands in as `isOlder`. */
export function sweepPoints(cases, setting, metric, run) {
  const hasRun = (point) => point.status === "ok" || hasFailed(point);
  const found = linesIn(cases, setting).flatMap(({ one, line }) => {
    const points = pointsOf(line, metric);
    const own = points.filter((point) => buildOf(point.run) === buildOf(run));
    const isEarlier = (point) => point.run.time < run.time && [run.line, null].includes(point.run.line);
    const point = own.findLast(hasRun) ?? own.at(-1) ?? (!line.hasEnded && points.filter(hasRun).findLast(isEarlier));
    return point ? { ...point, one, line, series: seriesOf(line, metric), isOlder: !own.length } : [];
  });
  const byCase = groupedBy(found, ({ one }) => one); // a new version of a workload starts another line
  return [...byCase.values()].map((own) => own.findLast((point) => !point.isOlder) ?? own.at(-1));
}

/** The parameters of the suite's `baseline`, as [name, value]. */
export function baselineOf(points) {
  const details = points.flatMap(({ line, run }) => [detailOf(line, run) ?? [], line.details].flat());
  return details.find((detail) => detail.baseline.length)?.baseline ?? [];
}

export function levelsOf(points, axis) {
  const cases = points.map((point) => point.one);
  return inOrder(valuesOf(cases, axis));
}

/** A parameter that only follows the axis, as N may follow M, makes no lines of its own. */
export function sweepLines(points, axis) {
  const cases = points.map((point) => point.one);
  const atOnePlace = [...groupedBy(cases, (one) => parameter(one, axis)).values()];
  const others = varying(cases).filter((name) =>
    atOnePlace.some((group) => distinct(group.map((one) => parameter(one, name))).length > 1),
  );
  const byParameters = ({ one }) => others.map((name) => `${name}=${parameter(one, name) ?? "none"}`).join(", ");
  const places = distinct(points.map((point) => `${parameter(point.one, axis)} ${byParameters(point)}`));
  const byName = ({ one }) => one.name.replace(`${axis}=${parameter(one, axis)}`, `${axis}=*`);
  const levels = levelsOf(points, axis);
  const position = ({ one }) => levels.indexOf(parameter(one, axis));
  return [...groupedBy(points, places.length === points.length ? byParameters : byName)].map(([name, own], colour) => ({
    name: name || cases[0].suite,
    colour,
    points: own.sort((a, b) => position(a) - position(b)),
  }));
}
