// The report's data, and the ways to read what is packed in it. report/page/ writes it.

export const report = JSON.parse(document.getElementById("data").textContent);
export const isDated = report.runs.every((run) => run.time !== null);
export const caseById = new Map(report.cases.map((one) => [one.id, one]));
const runNumbers = new Map(report.runs.map((run, number) => [run, number]));
const VERDICT_ORDER = ["changed", "regressed", "failed", "missing", "improved", "inconclusive", "same"];

export function unpacked(text) {
  return [...new Float32Array(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer)];
}

/** Where a run lies along a chart. The runs of a CSV without dates follow each other at equal steps. */
export function placeOf(run) {
  return isDated ? run.time : runNumbers.get(run);
}

export function packagesOf(run) {
  return new Map(run.packages.map((number) => report.packages[number]));
}

export function seriesOf(line, metric) {
  return line.series.find((series) => series.metric === metric);
}

/** A line is one case in one environment. It has a point for each run. */
export function pointAt(line, place) {
  const [status, error, flags] = report.notes[line.notes[place]] ?? ["ok", "", []];
  return { run: report.runs[report.axes[line.axis][place]], place, status, error, flags };
}

/** Each with its value of the metric, or null where it gave none. */
export function pointsOf(line, metric) {
  const values = unpacked(seriesOf(line, metric)?.values ?? "");
  return report.axes[line.axis].map((_, place) => ({
    ...pointAt(line, place),
    value: Number.isFinite(values[place]) ? values[place] : null,
  }));
}

/** Of the default branch, if that has any. */
export function ownPoints(line, metric) {
  const points = pointsOf(line, metric);
  const mainline = points.filter((point) => point.run.line === null);
  return mainline.length ? mainline : points;
}

/** The samples, telemetry and log of a line in one run. The report has them for a few runs only. */
export function detailOf(line, run) {
  return line.details.find((detail) => detail.run === run.id);
}

export function hasFailed(point) {
  return ["failed", "oom", "timeout"].includes(point.status);
}

function mainVerdict(line) {
  return line.verdicts.find((verdict) => verdict.branch === null) ?? line.verdicts[0];
}

function rankOf(verdict) {
  if (!verdict) return VERDICT_ORDER.length;
  const rank = VERDICT_ORDER.indexOf(verdict.verdict);
  return verdict.branch || verdict.muted ? Math.max(rank, VERDICT_ORDER.indexOf("inconclusive")) : rank;
}

export function rankOfLine(line) {
  return rankOf(mainVerdict(line));
}

export function isNews(verdict) {
  return VERDICT_ORDER.slice(0, 4).includes(verdict?.verdict) || Boolean(verdict?.looks);
}

/** The metric that a verdict has news of, or else the first. */
export function leadingMetric(line) {
  const verdict = mainVerdict(line);
  return (isNews(verdict) && verdict.metric) || line.series[0]?.metric;
}

export function metricsOf(lines) {
  return [...new Set(lines.flatMap((line) => line.series.map((series) => series.metric)))];
}
