// The chart of one case's runs, with the panel that tells of the run that is pointed at.

import { choices, current, go, remember } from "./address.js";
import { chart, legendEntry } from "./chart.js";
import { hasFailed, isDated, placeOf, pointsOf, rankOfLine, report, seriesOf } from "./data.js";
import { distinct, el, fill } from "./dom.js";
import { runDetails, runPanel } from "./run.js";
import { extent, numberTicks, timeTicks } from "./scales.js";
import { dayOf } from "./words.js";

const ZOOM_DAYS = [90, 30];
const LONG_GAP = 3.5; // usual gaps, or days: a weekend is none

function runTicks(range, most) {
  return numberTicks(range, most).flatMap(([place]) => (report.runs[place] ? [[place, report.runs[place].id]] : []));
}

function markOf(point) {
  if (hasFailed(point)) return "failed";
  if (point.value === null) return "skipped";
  if (point.run.line !== null) return "branch";
  return point.flags.length ? "flagged" : undefined;
}

/** What the chart draws of one environment. */
export function trace(one, line, metric) {
  const setting = report.settings[line.setting];
  const hasTwin = one.lines.some((other) => other !== line && other.setting === line.setting);
  const own = {
    line,
    env: setting.id,
    colour: hasTwin ? report.settings.length + one.lines.indexOf(line) : line.setting,
  };
  own.name = setting.name + (hasTwin ? ` (version ${line.version})` : "");
  own.series = seriesOf(line, metric);
  own.points = pointsOf(line, metric)
    .filter((point) => point.value !== null || point.status !== "ok")
    .map((point) => ({ ...point, trace: own, x: placeOf(point.run), y: point.value, mark: markOf(point) }))
    .sort((a, b) => a.x - b.x);
  const gaps = own.points.slice(1).map((point, index) => point.x - own.points[index].x);
  own.longestGap = LONG_GAP * Math.max(86400, gaps.sort((a, b) => a - b)[gaps.length >> 1] ?? 0);
  return own;
}

export function chosenPoint(traces, state) {
  const preferred = traces.filter((one) => one.env === state.env).reverse();
  const worstFirst = traces.toSorted((a, b) => rankOfLine(a.line) - rankOfLine(b.line));
  const ordered = [...preferred, ...worstFirst].filter((one) => one.points.length);
  const named = ordered.flatMap((one) => one.points).find((point) => point.run.id === state.run);
  return named ?? ordered[0]?.points.findLast((point) => point.run.line === null) ?? ordered[0]?.points.at(-1);
}

function rangeControls(points, range, picked) {
  const [first, last] = extent(points.map((point) => point.x));
  const spans = isDated ? ZOOM_DAYS.filter((days) => days * 86400 < last - first) : [];
  const ranges = spans.map((days) => [`${days} days`, { from: Math.floor(last - days * 86400), to: null }]);
  const options = [["All", { from: null, to: null }], ...ranges];
  const chosen = options.findIndex(([, ends]) => `${ends.from ?? ""}` === (current().from ?? "") && !current().to);
  const zoomIn = () => {
    const [from, to] = range ?? [first, last];
    const middle = Math.max(from, Math.min(to, picked().x));
    go({ from: Math.floor((from + middle) / 2), to: Math.ceil((to + middle) / 2) });
  };
  const zoomOut = () => {
    const [from, to] = range ?? [first, last];
    const wider = {
      from: Math.floor(Math.max(first, 1.5 * from - to / 2)),
      to: Math.ceil(Math.min(last, 1.5 * to - from / 2)),
    };
    go(wider.from <= first && wider.to >= last ? options[0][1] : wider);
  };
  return el(
    "div.choices",
    {},
    choices("range", options, chosen),
    el("button", { id: "zoom", onclick: zoomIn }, "Zoom in"),
    el("button", { id: "zoom-out", onclick: zoomOut }, "Zoom out"),
  );
}

function historyLegend(traces, points) {
  const branches = distinct(points.flatMap((point) => point.run.line ?? []));
  const named = branches.slice(-3).join(", ") + (branches.length > 3 ? ` and ${branches.length - 3} more` : "");
  return el(
    "p.legend",
    {},
    traces.map((one) => legendEntry(one.name, one.colour)),
    points.some((point) => point.mark === "flagged") && legendEntry("flagged", "flagged"),
    branches.length && legendEntry(named, "branch"),
  );
}

function rangeIn(state, points) {
  const all = extent(points.map((point) => point.x));
  const range = [state.from, state.to].map((end, side) => (Number.isFinite(Number(end)) ? Number(end) : all[side]));
  return range[0] < range[1] ? range : all;
}

/** The shifts, and the runs on which an output changed. */
function rulesOf(traces, shifts) {
  const changed = traces.flatMap((one) =>
    one.line.verdicts
      .filter(({ verdict, since }) => verdict === "changed" && since !== null)
      .map(({ since }) => ({ one, run: report.runs[since], shift: { change: "output changed" } })),
  );
  return [...changed, ...shifts].map(({ shift, run, one }) => ({
    x: placeOf(run),
    colour: one.colour,
    label: `${shift.change || shift.levels} ${shift.gradual ? "since" : "on"} ${dayOf(run)}`,
  }));
}

/** `details` are the samples, telemetry and log of the run that the panel tells of. */
export function historyChart(title, unit, traces, shifts, state) {
  let picked = chosenPoint(traces, state);
  if (!picked) return { chart: el("p.card.quiet", {}, "No run has a value of this case yet.") };
  // A date in the future would press all others into a corner, so it is in sight only where it was asked for.
  const points = traces.flatMap((one) => one.points).filter(({ run }) => !run.isMisdated || picked.run.isMisdated);
  const range = rangeIn(state, points);
  const panel = el("aside.card", { id: "run", "aria-live": "polite" }, runPanel(picked));
  const details = el("div", {}, runDetails(picked));
  const drawn = chart({
    id: "history",
    title,
    unit,
    xTitle: !isDated && "run",
    height: 340,
    lines: traces,
    range,
    picked,
    ticks: isDated ? timeTicks : runTicks,
    rules: rulesOf(traces, shifts),
    show: (point) => {
      const open = [...panel.querySelectorAll("details[open]")].map(({ id }) => id);
      fill(panel, runPanel(point));
      for (const id of open) document.getElementById(id)?.setAttribute("open", "");
      details.style.minHeight = `${details.offsetHeight}px`; // or the page would scroll under the pointer
      fill(details, runDetails(point));
    },
    pick: (point) => {
      picked = point;
      remember({ env: point.trace.env, run: point.run.id });
    },
    zoom: ([from, to]) => go({ from: Math.floor(from), to: Math.ceil(to) }),
  });
  const toolbar = el(
    "div.toolbar",
    {},
    el("h2", {}, title),
    rangeControls(points, range, () => picked),
  );
  const hint = el("p.hint", {}, "Point at a run or use the arrow keys to read it. Drag sideways to zoom.");
  const isLost = state.run && picked.run.id !== state.run;
  const lost = isLost && el("p.notice", {}, `The run ${state.run} has no value here, so the newest run is shown.`);
  const card = el("div.card", {}, toolbar, drawn, historyLegend(traces, points), hint);
  return { chart: [lost, el("div.split", {}, card, panel)], details };
}
