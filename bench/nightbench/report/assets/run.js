// What the report knows of one case in one run.

import { current, link } from "./address.js";
import { chartWithReadout } from "./chart.js";
import { detailOf, hasFailed, packagesOf, report, unpacked } from "./data.js";
import { cells, distinct, el, facts, folded, joined, section, table } from "./dom.js";
import { numberTicks } from "./scales.js";
import { amount, badge, changeList, counted, dayOf, figure, flagNotes, moment, shortSha } from "./words.js";

const CHANGES_IN_SIGHT = 5;
const PHASES = { tracing: "tracing, by dynamo", autograd: "autograd's tracing", native: "the native compiler" };
const SENSORS = [
  ["sm_mhz", "SM clock", "MHz"],
  ["temperature_c", "temperature", "°C"],
  ["power_w", "power", "W"],
];

/** The commit, the driver and the packages, the likeliest to blame first. */
export function changedPackages(id, before, after) {
  const [old, now] = [before, after].map(packagesOf);
  const inBoth = [...now.keys()].filter((name) => old.has(name));
  const packages = distinct([...report.mainPackages, ...inBoth, ...now.keys(), ...old.keys()])
    .filter((name) => old.get(name) !== now.get(name))
    .map((name) => `${name} ${old.get(name) ?? "absent"} → ${now.get(name) ?? "absent"}`);
  const others = [
    before.sha !== after.sha && `commit ${shortSha(before.sha)} → ${shortSha(after.sha)}`,
    before.driver && after.driver && before.driver !== after.driver && `driver ${before.driver} → ${after.driver}`,
  ];
  const changes = [...others.filter(Boolean), ...packages];
  return changes.length ? changeList(id, changes, CHANGES_IN_SIGHT) : "no package or commit";
}

/** All else that the run measured of the case, such as its memory or a kernel's registers. */
function otherMetrics({ trace, place }) {
  return trace.line.series
    .filter((series) => series !== trace.series)
    .map((series) => [series, unpacked(series.values)[place]])
    .filter(([, value]) => Number.isFinite(value))
    .map(([{ metric, unit }, value]) => [metric, amount(value, unit)]);
}

export function runPanel(point) {
  const { run, trace } = point;
  const packages = packagesOf(run);
  // A run that did not build has no packages to set against.
  const before = trace.points
    .slice(0, trace.points.indexOf(point))
    .findLast((other) => other.run.line === null && other.run.packages.length);
  const error = (!packages.size && run.error) || point.error;
  return [
    el("p.eyebrow", {}, `${trace.name} · ${run.time === null ? dayOf(run) : moment(run.time)}`),
    el(
      "p.value",
      {},
      point.value === null
        ? badge(point.status, hasFailed(point) ? "bad" : "warn")
        : amount(point.value, trace.series.unit),
    ),
    run.line && el("p", {}, badge(run.line), " is kept apart from the default branch"),
    error && el("pre.error", { tabindex: 0 }, error),
    flagNotes(point.flags),
    facts([
      ...otherMetrics(point),
      ...report.mainPackages.map((name) => [name, packages.get(name)]),
      ["commit", [run.branch, run.sha?.slice(0, 10), run.dirty && "(dirty)"].filter(Boolean).join(" ")],
      ["changed", before && packages.size && changedPackages("changed", before.run, run)],
      ["driver", run.driver],
      ["host", run.host],
      ["run", run.id],
    ]),
    packages.size && folded("packages", counted(packages.size, "package"), facts([...packages])),
  ];
}

/** Compile time by phase, with a column for each side. Nothing where a side compiled nothing. */
export function phaseTable(titles, sides) {
  const seconds = sides.flatMap(Object.values);
  if (!sides.length || sides.some((side) => !Object.values(side).some(Boolean))) return null;
  const bar = (value) => el("div.bar", { style: `width: ${(100 * value) / Math.max(...seconds)}%` });
  const rows = Object.keys(sides[0])
    .filter((name) => sides.some((side) => side[name]))
    .map((name) =>
      cells(PHASES[name] ?? name, ...sides.map((side) => [amount(side[name] ?? 0, "s"), bar(side[name])])),
    );
  return el("div.phases", {}, table(null, ["Phase of compiling", ...titles], rows));
}

function smallChart(options, line, describe) {
  const drawn = chartWithReadout({ ...options, height: 150, ticks: numberTicks, lines: [line] }, describe);
  return line.points.length && el("div.card", {}, el("h3", {}, options.title), drawn);
}

function samplesChart(detail, { series, colour }) {
  const [, unit, count, packed] = detail.samples.find(([metric]) => metric === series?.metric) ?? [];
  if (!count) return null;
  const values = unpacked(packed);
  const stride = Math.ceil(count / values.length);
  const points = values.map((y, index) => ({ x: 1 + index * stride, y })).filter(({ y }) => Number.isFinite(y));
  const title = (values.length < count ? `${values.length} of ` : "") + counted(count, "sample");
  const describe = ({ x, y }) => `Sample ${x}: ${amount(y, unit)}`;
  return smallChart({ id: "samples", title, unit, xTitle: "sample" }, { colour, points, loose: true }, describe);
}

function telemetryCharts(detail, { colour }) {
  return detail.gpus.flatMap((gpu, number) =>
    SENSORS.map(([sensor, name, unit]) => {
      const seconds = unpacked(gpu.seconds);
      const points = unpacked(gpu[sensor])
        .map((y, index) => ({ x: seconds[index], y }))
        .filter(({ y }) => Number.isFinite(y));
      const options = { id: `${sensor}-${number}`, title: `GPU ${number}: ${name}`, unit, xTitle: "seconds" };
      return smallChart(options, { colour, points }, ({ x, y }) => `After ${figure(x)} s: ${amount(y, unit)}`);
    }),
  );
}

/** It opens at its end, where the traceback is. */
function logOf(log) {
  const title = log.cut
    ? `The end of the log. Earlier lines are left out; the run's folder has all of ${log.name}`
    : "The log";
  const text = el("pre", { tabindex: 0 }, log.text || "It is empty.");
  queueMicrotask(() => text.scrollTo(0, text.scrollHeight));
  return el("div.card", { id: "log", tabindex: -1 }, el("h3", {}, title), text);
}

/** Of this very run, so that one night's flags never stand above another night's clocks. */
export function runDetails({ run, trace }) {
  const detail = detailOf(trace.line, run);
  const title = `The run of ${run.time === null ? run.id : moment(run.time)} in ${trace.name}`;
  if (detail) {
    const charts = [samplesChart(detail, trace), telemetryCharts(detail, trace), phaseTable(["Time"], [detail.phases])];
    return section(title, detail.log && logOf(detail.log), el("div.tiles", {}, charts));
  }
  const others = trace.points
    .filter((point) => detailOf(trace.line, point.run))
    .map((point) => link({ ...current(), env: trace.env, run: point.run.id }, dayOf(point.run)));
  const text = ["The report holds no samples or log of this run. It has those of ", joined(others, ", "), "."];
  return others.length && section(title, el("p.quiet", {}, text));
}
