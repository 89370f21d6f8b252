// One case's page: its environments on one chart, its verdicts and its shifts.

import { choices, link } from "./address.js";
import { legendEntry } from "./chart.js";
import { leadingMetric, mainVerdict, metricsOf, placeOf, rankOf, report } from "./data.js";
import { cells, el, folded, heading, joined, section, table } from "./dom.js";
import { chosenPoint, historyChart, trace } from "./history.js";
import { changedPackages } from "./run.js";
import { isInSweep } from "./sweeps.js";
import { dayOf, fromTo, metricTitle, percent, sizeOfShift, verdictBadge } from "./words.js";

function verdictRows(traces, metric, state) {
  return traces.flatMap((one) =>
    one.line.verdicts
      .filter((verdict) => [null, "output", metric].includes(verdict.metric))
      .map((verdict) => {
        const since = verdict.since !== null && `since ${dayOf(report.runs[verdict.since])}`;
        const where = [legendEntry(one.name, one.colour), verdict.branch && ` on ${verdict.branch}`];
        const row = cells(
          where,
          [verdictBadge(verdict), el("p.quiet", {}, joined([since, verdict.reason, verdict.sight]))],
          fromTo(verdict),
          percent(verdict.ratio),
        );
        if (one.env === state.env) row.setAttribute("aria-current", "true");
        return row;
      }),
  );
}

function shiftRow({ shift, run, one }, address) {
  const size = el(`b.${one.series.better ? (shift.worse ? "bad" : "good") : "plain"}`, {}, sizeOfShift(shift));
  return cells(
    link({ ...address, env: one.env, run: run.id }, shift.gradual && "gradually since ", dayOf(run)),
    legendEntry(one.name, one.colour),
    [size, el("p.quiet", {}, fromTo({ ...shift, unit: one.series.unit }))],
    changedPackages(report.runs[shift.before], run),
  );
}

export function caseView(one, state) {
  const metrics = metricsOf(one.lines);
  const worst = one.lines.toSorted((a, b) => rankOf(mainVerdict(a)) - rankOf(mainVerdict(b)))[0];
  const metric = [state.metric, leadingMetric(worst), metrics[0]].find((name) => metrics.includes(name));
  const all = one.lines.map((line) => trace(one, line, metric));
  // Values in different units cannot share a scale, so the chosen environment's unit decides who is drawn.
  const about = chosenPoint(all, state)?.trace.series ?? all.find(({ series }) => series)?.series;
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
  const history = historyChart(title, traces, shifts, state);
  const verdicts = verdictRows(all, metric, state);
  const sweep = isInSweep(one) && link({ sweep: one.suite, metric }, `the sweep of ${one.suite}`);
  return [
    el("p.eyebrow", {}, "Case", sweep && [" in ", sweep]),
    heading(one.title),
    state.metric &&
      ![metric, "output"].includes(state.metric) &&
      el("p.notice", {}, `This case has no metric ${state.metric} in this report.`),
    metrics.length > 1 &&
      choices(
        "metric",
        metrics.map((name) => [name, { metric: name }]),
        metrics.indexOf(metric),
      ),
    apart.length && el("p.notice", {}, "In another unit, and so on a chart of its own: ", joined(apart, ", ")),
    history.chart,
    verdicts.length && section("Verdicts", table("verdicts", ["Environment", "Verdict", "Values", "Change"], verdicts)),
    shifts.length &&
      section(
        "Shifts",
        table(
          "shifts",
          ["Date", "Environment", "Size", "What changed"],
          shifts.map((each) => shiftRow(each, { case: one.id, metric })),
        ),
      ),
    history.details,
    one.params.length &&
      folded("params", "Parameters", el("pre", {}, one.params.map((pair) => pair.join(" = ")).join("\n"))),
  ];
}
