// The first page: the night, then all cases by environment, the sweeps and the comparisons.

import { growingTable, link, remember } from "./address.js";
import { comparisonList } from "./comparisons.js";
import { isNews, leadingMetric, metricsOf, ownPoints, pointsOf, rankOfLine, report, seriesOf } from "./data.js";
import { distinct, el, fill, joined, section } from "./dom.js";
import { sparkline } from "./drawing.js";
import { newestRun, nightSummary } from "./night.js";
import { allLines, lastNight, matching } from "./search.js";
import { sweepList } from "./sweeps.js";
import { amount, counted, dayOf, metricTitle } from "./words.js";

const NEWS_IN_A_CELL = 3;

/** The newest value, with all that must be known to read it. */
function newestValue({ run, value, flags }, series) {
  const notes = [run.line, dayOf(run) !== dayOf(newestRun) && dayOf(run)];
  return el(
    "span",
    {},
    value === null ? "–" : el("span.whole", {}, amount(value, series.unit)),
    flags.map(([name]) => el("small.warn", {}, ` ${name}`)),
    notes.filter(Boolean).map((note) => el("small.quiet", {}, ` ${note}`)),
  );
}

/** A verdict has levels of its own, as its change is not that of the newest value. */
function newsLine({ word, size, tone, metric, levels, since, branch, muted }) {
  const notes = joined(
    [
      metric,
      levels || (since !== null && `since ${dayOf(report.runs[since])}`),
      branch && `on ${branch}`,
      muted && "(muted)",
    ],
    " ",
  );
  return el("small.quiet", {}, el(`b.${tone}`, {}, joined([word, size], " ")), " ", notes);
}

function remarks(line, series, { status }) {
  const [news, shift] = [
    line.verdicts.filter((each) => isNews(each) || each.verdict === "improved"),
    series?.shifts.at(-1),
  ];
  const more = news.length > NEWS_IN_A_CELL && el("small.quiet", {}, `and ${news.length - NEWS_IN_A_CELL} more`);
  if (news.length) return [news.slice(0, NEWS_IN_A_CELL).map(newsLine), more];
  const own = line.verdicts.find((verdict) => verdict.metric === series?.metric) ?? line.verdicts[0];
  const since = shift && `${shift.word} ${shift.size || shift.levels} on ${dayOf(report.runs[shift.first])}`;
  return el("small.quiet", {}, (status !== "ok" && (own?.reason.slice(0, 80) ?? status)) || since || own?.label);
}

function overviewCell(one, line, metric) {
  if (!line) return el("td");
  const [series, points, setting] = [seriesOf(line, metric), ownPoints(line, metric), report.settings[line.setting]];
  const tone = line.verdicts.find((verdict) => verdict.metric === metric && !verdict.branch)?.tone ?? "plain";
  const name = el("span.environment", {}, setting.name);
  const newest = pointsOf(line, metric).at(-1); // which may be of a branch, or have uncommitted changes
  const newer = newest.run !== points.at(-1).run && newestValue(newest, series);
  const text = el("span", {}, name, newestValue(points.at(-1), series), newer, remarks(line, series, points.at(-1)));
  const address = { case: one.id, metric: leadingMetric(line), env: setting.id };
  return el("td.cell", { style: `order: ${rankOfLine(line)}` }, link(address, sparkline(points, tone, 72, 28), text));
}

/** A row shows one metric in all its cells: the case's first. */
function caseRow(one, columns) {
  const [metric] = metricsOf(one.lines);
  const about = one.lines.map((line) => seriesOf(line, metric)).find(Boolean);
  const caption = about && el("p.quiet", {}, metricTitle({ metric, better: about.better }));
  const lines = columns.map((number) => one.lines.findLast((line) => line.setting === number));
  return el(
    "tr",
    {},
    el("th", { scope: "row" }, link({ case: one.id }, one.title), caption),
    lines.map((line) => overviewCell(one, line, metric)),
  );
}

/** The worst case is the first row, and the worst environment the first column. */
function caseTable(lines) {
  if (!lines.length) return el("p.card.quiet", {}, "No case matches.");
  const ordered = lines.toSorted((a, b) => rankOfLine(a.line) - rankOfLine(b.line));
  const found = distinct(ordered.map(({ one }) => one));
  const withNews = ordered.filter(({ line }) => line.verdicts.some(isNews)).map(({ line }) => line.setting);
  const columns = distinct([...withNews, ...lines.map(({ line }) => line.setting).sort((a, b) => a - b)]);
  const titles = [counted(found.length, "case"), ...columns.map((number) => report.settings[number].name)];
  return growingTable("cases", titles, found, (one) => caseRow(one, columns));
}

function caseList(state) {
  const environment = report.environments.find(({ id }) => id === state.env);
  const lines = environment
    ? lastNight(environment).filter(({ outcomes }) => outcomes.includes(state.outcome))
    : allLines();
  const results = el("div", {}, caseTable(matching(lines, state.q ?? "")));
  let isTyping = false;
  const box = el("input", {
    id: "filter",
    type: "search",
    value: state.q,
    placeholder: "Name, verdict, flag, package, date or commit",
    "aria-label": "Search the cases",
    onblur: () => {
      isTyping = false;
    },
    oninput: () => {
      remember({ q: box.value, cases: null }, !isTyping); // one search is one step for Back
      isTyping = true;
      fill(results, caseTable(matching(lines, box.value)));
    },
  });
  const narrowed = environment && `Only "${state.outcome}" in the last night of ${environment.name}. `;
  return el(
    "section",
    { id: (state.q || environment) && "target", tabindex: -1 },
    el("div.toolbar", {}, el("h2", {}, "Cases"), box),
    narrowed && el("p.notice", {}, narrowed, link({}, "Show all")),
    results,
  );
}

export function overview(state) {
  const sweeps = sweepList();
  return [
    nightSummary(),
    report.cases.length && caseList(state),
    sweeps && section("Sweeps", sweeps),
    report.comparisons.length && section("Comparisons", comparisonList()),
  ];
}
