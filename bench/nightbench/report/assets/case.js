// One case's page: its environments on one chart, its verdicts and its shifts.

import { link, metricChoices } from "./address.js";
import { legendEntry } from "./chart.js";
import { pairedNights } from "./comparisons.js";
import { isNews, leadingMetric, metricsOf, placeOf, rankOfLine, report } from "./data.js";
import { cells, el, folded, heading, joined, section, table } from "./dom.js";
import { chosenPoint, historyChart, trace } from "./history.js";
import { changedPackages } from "./run.js";
import { isInSweep } from "./sweeps.js";
import { dayOf, metricTitle, moment, verdictBadge } from "./words.js";

function verdictRows(traces, metric, state) {
  return traces.flatMap((one) =>
    one.line.verdicts
      .filter((verdict) => [null, "output", metric].includes(verdict.metric) || isNews(verdict))
      .map((verdict) => {
        const since = verdict.since !== null && `since ${dayOf(report.runs[verdict.since])}`;
        const where = [legendEntry(one.name, one.colour), verdict.branch && ` on ${verdict.branch}`];
        const cause = verdict.cause && verdict.cause !== verdict.reason && `Cause: ${verdict.cause}`;
        const notes = [joined([since, verdict.reason, verdict.sight]), cause];
        const row = cells(
          where,
          [verdictBadge(verdict), " ", verdict.metric, notes.map((note) => el("p.quiet", {}, note))],
          verdict.levels,
          verdict.change,
        );
        if (one.env === state.env) row.setAttribute("aria-current", "true");
        return row;
      }),
  );
}

function shiftRow({ shift, run, one }, index, address) {
  return cells(
    link({ ...address, env: one.env, run: run.id }, shift.gradual && "gradually since ", dayOf(run)),
    legendEntry(one.name, one.colour),
    [el(`b.${shift.tone}`, {}, shift.size), ` ${shift.word}`, el("p.quiet", {}, shift.levels)],
    changedPackages(`shift-${index}`, report.runs[shift.before], run),
  );
}

/** What `triage` has measured side by side: an incident's two nights, or those that a blind history cannot judge. */
function pairedRows(traces, address) {
  const night = (id) => dayOf(report.runs.find((run) => run.id === id) ?? { id, time: null });
  return traces.flatMap((one) =>
    pairedNights({ ...address, env: one.env }).map(({ id, time, repeats, verdict }) =>
      cells(
        [link({ comparison: id }, repeats.map(night).join(" → ")), el("p.quiet", {}, `measured ${moment(time)}`)],
        legendEntry(one.name, one.colour),
        [verdictBadge(verdict), el("p.quiet", {}, verdict.reason)],
        [verdict.change, el("p.quiet", {}, verdict.levels)],
      ),
    ),
  );
}

export function caseView(one, state) {
  const metrics = metricsOf(one.lines);
  const worst = one.lines.toSorted((a, b) => rankOfLine(a) - rankOfLine(b))[0];
  const metric = [state.metric, leadingMetric(worst), metrics[0]].find((name) => metrics.includes(name));
  const all = one.lines.map((line) => trace(one, line, metric));
  // Values in different units cannot share a scale, so the chosen environment's unit decides who is drawn.
  const chosen = chosenPoint(all, state);
  const about = chosen?.trace.series ?? all.find(({ series }) => series)?.series;
  const traces = all.filter(({ series }) => !series || series.unit === about.unit);
  const apart = all
    .filter((each) => !traces.includes(each))
    .map((each) => link({ case: one.id, metric, env: each.env }, each.name));
  const shifts = traces
    .flatMap((each) =>
      (each.series?.shifts ?? []).map((shift) => ({ shift, run: report.runs[shift.first], one: each })),
    )
    .sort((a, b) => placeOf(b.run) - placeOf(a.run));
  const title = about ? metricTitle(about) : "Runs";
  const history = historyChart(title, about?.unit, traces, shifts, state);
  const verdicts = verdictRows(all, metric, state);
  const paired = pairedRows(all, { case: one.id, metric });
  const sweep =
    isInSweep(one) && link({ sweep: one.suite, metric, env: chosen?.trace.env }, `the sweep of ${one.suite}`);
  return [
    el("p.eyebrow", {}, "Case", sweep && [" in ", sweep]),
    heading(one.title),
    state.metric &&
      ![metric, "output"].includes(state.metric) &&
      el("p.notice", {}, `This case has no metric ${state.metric} in this report.`),
    metricChoices(metrics, metric),
    apart.length && el("p.notice", {}, "In another unit, and so on a chart of its own: ", joined(apart, ", ")),
    history.chart,
    verdicts.length && section("Verdicts", table("verdicts", ["Environment", "Verdict", "Values", "Change"], verdicts)),
    shifts.length &&
      section(
        "Shifts",
        table(
          "shifts",
          ["Date", "Environment", "Size", "What changed"],
          shifts.map((each, index) => shiftRow(each, index, { case: one.id, metric })),
        ),
      ),
    paired.length &&
      section("Nights in pairs", table("paired", ["Nights", "Environment", "Verdict", "Change"], paired)),
    history.details,
    one.params.length &&
      folded("params", "Parameters", el("pre", {}, one.params.map((pair) => pair.join(" = ")).join("\n"))),
  ];
}
