// The first page: the night, then all cases by environment, the sweeps and the comparisons.

import { growingTable, link, remember } from "./address.js";
import { comparisonList } from "./comparisons.js";
import { isNews, leadingMetric, mainVerdict, ownPoints, rankOf, report, seriesOf } from "./data.js";
import { el, fill, heading, section } from "./dom.js";
import { sparkline } from "./drawing.js";
import { nightSummary } from "./night.js";
import { matching } from "./search.js";
import { sweepList } from "./sweeps.js";
import { amount, counted, dayOf, percent, sizeOfShift, toneOf } from "./words.js";

function remark(line, verdict, series, newest) {
  const flags = newest.flags.map(([name]) => name).join(", ");
  if (isNews(verdict)) {
    const notes = [
      verdict.word,
      percent(verdict.ratio),
      verdict.muted && "(muted)",
      verdict.branch && `on ${verdict.branch}`,
    ];
    const metric = verdict.metric && line.series.length > 1 && `(${verdict.metric})`;
    return el(`b.${toneOf(verdict)}`, {}, [...notes, metric, line.detail?.log && "· log"].filter(Boolean).join(" "));
  }
  const shift = series?.shifts.at(-1);
  if (flags) return el("span.warn", {}, flags);
  return el("span.quiet", {}, shift ? `${sizeOfShift(shift)} on ${dayOf(report.runs[shift.first])}` : verdict?.word);
}

function overviewCell(one, line) {
  if (!line) return el("td");
  const [verdict, metric] = [mainVerdict(line), leadingMetric(line)];
  const [series, points] = [seriesOf(line, metric), ownPoints(line, metric)];
  const newest = points.at(-1);
  const text = el(
    "span",
    {},
    el("span", {}, amount(newest.value, series?.unit) || "–"),
    remark(line, verdict, series, newest),
  );
  const address = { case: one.id, metric, env: report.settings[line.setting].id };
  return el("td.cell", {}, link(address, sparkline(points, verdict ? toneOf(verdict) : "plain", 72, 28), text));
}

function caseTable(query) {
  const rank = (one) => Math.min(...one.lines.map((line) => rankOf(mainVerdict(line))));
  const found = matching(report.cases, query).toSorted((a, b) => rank(a) - rank(b));
  if (!found.length) return el("p.card.quiet", {}, "No case matches.");
  const columns = [...report.settings.keys()].filter((n) =>
    found.some((one) => one.lines.some((line) => line.setting === n)),
  );
  const row = (one) =>
    el(
      "tr",
      {},
      el("th", { scope: "row" }, link({ case: one.id }, one.title)),
      columns.map((number) =>
        overviewCell(
          one,
          one.lines.findLast((line) => line.setting === number),
        ),
      ),
    );
  const titles = [counted(found.length, "case"), ...columns.map((number) => report.settings[number].name)];
  return growingTable("cases", titles, found, row);
}

function caseList(query) {
  const results = el("div", {}, caseTable(query));
  let isTyping = false;
  const box = el("input", {
    id: "filter",
    type: "search",
    value: query,
    placeholder: "Name, parameter, verdict, flag or package",
    "aria-label": "Search the cases",
    onblur: () => {
      isTyping = false;
    },
    oninput: () => {
      remember({ q: box.value, cases: null }, !isTyping); // one search is one step for Back
      isTyping = true;
      fill(results, caseTable(box.value));
    },
  });
  return el(
    "section",
    { id: query && "target", tabindex: -1 },
    el("div.toolbar", {}, el("h2", {}, "Cases"), box),
    results,
  );
}

export function overview(state) {
  const hasHistory = report.runs.length > 0;
  const sweeps = sweepList();
  return [
    hasHistory ? [nightSummary(), caseList(state.q ?? "")] : heading(counted(report.comparisons.length, "comparison")),
    sweeps && section("Sweeps", sweeps),
    report.comparisons.length && section("Comparisons", comparisonList()),
  ];
}
