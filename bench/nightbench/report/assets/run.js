// What the report knows of one case in one run.

import { chartWithReadout } from "./chart.js";
import { hasFailed, packagesOf, unpacked } from "./data.js";
import { distinct, el, facts, folded, section } from "./dom.js";
import { numberTicks } from "./scales.js";
import { amount, badge, counted, dayOf, figure, moment } from "./words.js";

const MAIN_PACKAGES = ["torch", "triton", "pytorch-triton", "torchao", "transformers"];
const MOST_CHANGED = 8;
const SENSORS = [
  ["sm_mhz", "SM clock", "MHz"],
  ["temperature_c", "temperature", "°C"],
  ["power_w", "power", "W"],
];

export function changedPackages(before, after) {
  const [old, now] = [before, after].map(packagesOf);
  const names = distinct([...MAIN_PACKAGES, ...now.keys(), ...old.keys()]).filter(
    (name) => old.get(name) !== now.get(name),
  );
  const parts = names
    .slice(0, MOST_CHANGED)
    .map((name) => `${name} ${old.get(name) ?? "absent"} → ${now.get(name) ?? "absent"}`);
  if (names.length > MOST_CHANGED) parts.push(`${names.length - MOST_CHANGED} more packages`);
  if (before.sha !== after.sha)
    parts.push(`commit ${[before, after].map(({ sha }) => sha?.slice(0, 7) ?? "unknown").join(" → ")}`);
  if (before.driver && after.driver && before.driver !== after.driver)
    parts.push(`driver ${before.driver} → ${after.driver}`);
  return parts.join(", ") || "no package or commit";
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
    point.flags.map(([name, text]) => el("p", {}, badge(name, "warn"), ` ${text}`)),
    facts([
      ...MAIN_PACKAGES.map((name) => [name, packages.get(name)]),
      ["commit", [run.branch, run.sha?.slice(0, 10), run.dirty && "(dirty)"].filter(Boolean).join(" ")],
      ["changed", before && packages.size && changedPackages(before.run, run)],
      ["driver", run.driver],
      ["host", run.host],
      ["run", run.id],
    ]),
    packages.size && folded("packages", counted(packages.size, "package"), facts([...packages])),
  ];
}

function smallChart(id, title, points, colour, describe, loose) {
  const options = { id, title, height: 130, ticks: numberTicks, lines: [{ colour, points, loose }] };
  return points.length && el("div.card", {}, el("h3", {}, title), chartWithReadout(options, describe));
}

function samplesChart({ line, series, colour }) {
  const [, unit, count, packed] = line.detail.samples.find(([metric]) => metric === series?.metric) ?? [];
  if (!count) return null;
  const values = unpacked(packed);
  const stride = Math.ceil(count / values.length);
  const points = values.map((y, index) => ({ x: 1 + index * stride, y })).filter(({ y }) => Number.isFinite(y));
  const title = (values.length < count ? `${values.length} of ` : "") + counted(count, "sample");
  return smallChart("samples", title, points, colour, ({ x, y }) => `Sample ${x}: ${amount(y, unit)}`, true);
}

function telemetryCharts({ line, colour }) {
  return line.detail.gpus.flatMap((gpu, number) =>
    SENSORS.map(([sensor, name, unit]) => {
      const seconds = unpacked(gpu.seconds);
      const points = unpacked(gpu[sensor])
        .map((y, index) => ({ x: seconds[index], y }))
        .filter(({ y }) => Number.isFinite(y));
      const describe = ({ x, y }) => `After ${figure(x)} s: ${amount(y, unit)}`;
      return smallChart(`${sensor}-${number}`, `GPU ${number}: ${name} (${unit})`, points, colour, describe);
    }),
  );
}

function logOf({ log }) {
  const title = log.cut
    ? `The end of the log. Earlier lines are left out; the run's folder has all of ${log.name}`
    : "The log";
  return el("div.card", { id: "log" }, el("h3", {}, title), el("pre", { tabindex: 0 }, log.text || "It is empty."));
}

export function newestRunDetails(trace) {
  const { detail } = trace.line;
  const charts = detail ? [samplesChart(trace), ...telemetryCharts(trace)].filter(Boolean) : [];
  if (!charts.length && !detail?.log) return null;
  const which = el("p.quiet", {}, detail.run);
  return section(
    `The newest measurement in ${trace.name}`,
    which,
    detail.log && logOf(detail),
    el("div.tiles", {}, charts),
  );
}
