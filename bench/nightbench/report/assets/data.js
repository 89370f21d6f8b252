// The report's data, and the ways to read what is packed in it. report/page/ writes it.

export const report = JSON.parse(document.getElementById("data").textContent);
export const isDated = report.runs.every((run) => run.time !== null);
export const caseById = new Map(report.cases.map((one) => [one.id, one]));
const VERDICT_ORDER = ["changed", "regressed", "failed", "missing", "improved", "inconclusive", "same"];

export function unpacked(text) {
  return [...new Float32Array(Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer)];
}

/** Where a run lies along a chart. The runs of a CSV without dates are numbers. */
export function placeOf(run) {
  if (isDated) return run.time;
  return Number.isFinite(Number(run.id)) ? Number(run.id) : report.runs.indexOf(run);
}

export function packagesOf(run) {
  return new Map(run.packages.map((number) => report.packages[number]));
}

export function seriesOf(line, metric) {
  return line.series.find((series) => series.metric === metric);
}

/** A line is one case in one environment. It has a point for each run, with no value where it gave none. */
export function pointsOf(line, metric) {
  const values = unpacked(seriesOf(line, metric)?.values ?? "");
  return report.axes[line.axis].map((number, place) => {
    const [status, error, flags] = report.notes[line.notes[place]] ?? ["ok", "", []];
    const value = Number.isFinite(values[place]) ? values[place] : null;
    return { run: report.runs[number], value, status, error, flags };
  });
}

/** Of the default branch, if that has any. */
export function ownPoints(line, metric) {
  const points = pointsOf(line, metric);
  const mainline = points.filter((point) => point.run.line === null);
  return mainline.length ? mainline : points;
}

export function hasFailed(point) {
  return ["failed", "oom", "timeout"].includes(point.status);
}

export function mainVerdict(line) {
  return line.verdicts.find((verdict) => verdict.branch === null) ?? line.verdicts[0];
}

export function rankOf(verdict) {
  if (!verdict) return VERDICT_ORDER.length;
  const rank = VERDICT_ORDER.indexOf(verdict.verdict);
  return verdict.branch || verdict.muted ? Math.max(rank, VERDICT_ORDER.indexOf("inconclusive")) : rank;
}

export function isNews(verdict) {
  return VERDICT_ORDER.slice(0, 4).includes(verdict?.verdict);
}

/** The metric that a verdict has news of, or else the first. */
export function leadingMetric(line) {
  const verdict = mainVerdict(line);
  return (isNews(verdict) && verdict.metric) || line.series[0]?.metric;
}

export function metricsOf(lines) {
  return [...new Set(lines.flatMap((line) => line.series.map((series) => series.metric)))];
}
