// The top of the first page: how the night went.

import { growingTable, link } from "./address.js";
import { comparisonCard, currentComparisons, pairedNights } from "./comparisons.js";
import { report } from "./data.js";
import { cells, distinct, el, folded, groupedBy, heading, joined, section } from "./dom.js";
import { incidentCard } from "./incidents.js";
import { allLines, lastNight } from "./search.js";
import { capitalised, clock, counted, day, dayOf, verdictBadge, whatMoved } from "./words.js";

const CARDS_IN_SIGHT = 4;

export const newestRun =
  report.environments
    .map(({ run }) => report.runs[run])
    .sort((a, b) => a.time - b.time)
    .at(-1) ?? report.runs.at(-1);

/** Each number leads to the cases that it counts. */
function countsOf(environment) {
  const outcomes = lastNight(environment).flatMap((each) => each.outcomes);
  const { ok = [], ...others } = Object.fromEntries(groupedBy(outcomes, String));
  const links = Object.entries(others).map(([outcome, { length }]) => {
    const count = el(outcome === "failed" ? "b.bad" : "span.warn", {}, `${length} ${outcome}`);
    return link({ env: environment.id, outcome }, count);
  });
  return [others.failed ? "bad" : "good", joined([`${ok.length} ok`, ...links])];
}

function outcome(environment, run) {
  const since = `its newest run is of ${dayOf(run)}`;
  const why = run.error.split("\n")[0];
  const [tone, counts] = countsOf(environment);
  return {
    ran: [tone, counts],
    interrupted: ["warn", ["interrupted: ", counts]],
    "not built": ["bad", el("span.bad.clamp", {}, why || "the environment did not build")],
    missing: ["warn", [el("b.warn", {}, "missing: "), `it stored no run this night; ${since}`, why && ` (${why})`]],
    overdue: ["warn", [el("b.warn", {}, "overdue: "), since]],
    relieved: ["plain", `another CPU model of its pool has run since; ${since}`],
    retired: ["plain", `retired; ${since}`],
  }[environment.state];
}

function environmentRow(environment) {
  const run = report.runs[environment.run];
  const [tone, text] = outcome(environment, run);
  const when = run.time === null ? "" : `${day(run.time)} ${clock(run.time)}`;
  return el(
    "li",
    {},
    el(`span.light.${tone}`),
    el("b", {}, environment.name, run.line && ` (${run.line})`),
    el("span.quiet.when", {}, when),
    el("span.outcome", {}, text),
  );
}

/** The most important thing: the default branch's incidents, other bad news, any finding, or that there is none. */
function answer(standing, elsewhere, [comparison]) {
  const absent = report.environments.filter(({ state }) => ["missing", "overdue", "interrupted"].includes(state));
  const states = distinct(absent.map(({ state }) => state)).join(" or ");
  const branches = distinct(elsewhere.map(({ branch }) => branch));
  const where = branches.length === 1 ? branches[0] : "other branches";
  const news = [
    (standing.length || report.hasUnreadable) && report.answer,
    comparison?.tone === "bad" && comparison.finding,
    elsewhere.length && `${counted(elsewhere.length, "incident")} on ${where}`,
    (comparison?.leads || !report.isJudged) && comparison?.finding,
    report.answer,
  ];
  const missing = absent.length && `${counted(absent.length, "environment")} ${states}`;
  return joined([capitalised(news.find(Boolean)), missing], ", ");
}

function cardList(id, incidents) {
  const list = (some) => el("ul.incidents", {}, some.map(incidentCard));
  const rest = incidents.slice(CARDS_IN_SIGHT);
  const words = distinct(rest.flatMap(({ changes }) => changes.map(({ word }) => word)));
  const more = rest.length && folded(`${id}-rest`, `${rest.length} more: ${words.join(", ")}`, list(rest));
  return el("div", { id }, list(incidents.slice(0, CARDS_IN_SIGHT)), more);
}

function blindRow({ address, name, sight }) {
  const [newest] = pairedNights(address);
  const paired = newest && link({ comparison: newest.id }, verdictBadge(newest.verdict), ` on ${day(newest.time)}`);
  return cells(link(address, name), sight, paired || "not measured");
}

function blindSeries() {
  const summary = `${report.blind.length} blind series: the history can miss a change that matters`;
  return folded(
    "blind",
    summary,
    growingTable("blind-series", ["Series", "Its history", "In pairs"], report.blind, blindRow),
  );
}

/** A flag keeps a run from opening an incident, but not from being seen. */
function suspects() {
  const found = allLines().flatMap(({ one, line }) =>
    line.verdicts.filter(({ looks, tone }) => looks && tone === "warn").map((verdict) => ({ one, line, verdict })),
  );
  const row = ({ one, line, verdict }) => {
    const { id, name } = report.settings[line.setting];
    const title = link({ case: one.id, metric: verdict.metric, env: id }, `${one.title} in ${name}`);
    return cells([title, el("p.quiet", {}, verdict.reason)], verdict.levels && whatMoved(verdict), verdict.change);
  };
  return found.length && growingTable("suspects", ["Undecided, and looks worse", "Values", "Change"], found, row, 3);
}

function calm() {
  const text = report.isJudged
    ? "No series of the default branch has a regression or failure that is not accepted."
    : ["The history cannot be judged yet: ", report.whyUnjudged, ". ", el("code", {}, "compare"), " needs no history."];
  return report.whyUnjudged && !report.hasUnreadable && el("p.card.quiet", {}, text);
}

export function nightSummary() {
  const open = report.incidents.filter((incident) => incident.status !== "dismissed");
  const [standing, elsewhere] = [open.filter(({ branch }) => !branch), open.filter(({ branch }) => branch)];
  const dismissed = report.incidents.filter((incident) => incident.status === "dismissed");
  const hardware = distinct(report.environments.map((environment) => environment.hardware));
  const comparisons = currentComparisons(report.isJudged ? newestRun.time : 0);
  const cards = comparisons.length && el("ul.incidents", { id: "findings" }, comparisons.map(comparisonCard));
  const isFirst = !standing.length || comparisons[0]?.tone === "bad";
  return el(
    "div.night",
    {},
    el(
      "div.lead",
      {},
      el(
        "p.eyebrow",
        {},
        joined([newestRun?.time && `Night of ${day(newestRun.time)}`, hardware.length === 1 && hardware[0]]),
      ),
      heading(answer(standing, elsewhere, comparisons)),
      report.notices.map((text) => el("p.notice", {}, text)),
      report.where && el("p.notice", {}, "This report has only what matches ", el("code", {}, report.where)),
      el("p.quiet", { id: "tally" }, report.tally && `Series of the default branch: ${report.tally}`),
    ),
    report.environments.length &&
      el("ul.environments.card", { "aria-label": "Environments" }, report.environments.map(environmentRow)),
    el(
      "div.news",
      {},
      isFirst && cards,
      standing.length ? cardList("incidents", standing) : calm(),
      !isFirst && cards,
      elsewhere.length && section("On other branches", cardList("branches", elsewhere)),
      suspects(),
      report.blind.length && blindSeries(),
      dismissed.length &&
        folded("dismissed", `${dismissed.length} dismissed by triage`, cardList("cleared", dismissed)),
    ),
  );
}
