// The top of the first page: how the night went.

import { growingTable, link } from "./address.js";
import { report } from "./data.js";
import { cells, el, folded, heading, joined, section } from "./dom.js";
import { incidentCard } from "./incidents.js";
import { clock, counted, day, dayOf } from "./words.js";

const CARDS_IN_SIGHT = 4;

function outcome(environment, run) {
  const since = `its newest run is of ${dayOf(run)}`;
  const why = run.error.split("\n")[0];
  const counts = joined([
    `${environment.ok} ok`,
    environment.failed && link({ q: "failed" }, el("b.bad", {}, `${environment.failed} failed`)),
    ...environment.flags.map(([flag, count]) => link({ q: flag }, el("span.warn", {}, `${count} ${flag}`))),
  ]);
  return {
    ran: [environment.failed ? "bad" : "good", counts],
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

function answer(standing) {
  const absent = report.environments.filter(({ state }) => ["missing", "overdue", "interrupted"].includes(state));
  const states = [...new Set(absent.map(({ state }) => state))].join(" or ");
  const parts = [
    standing.length ? counted(standing.length, "incident") : "No incident",
    absent.length && `${counted(absent.length, "environment")} ${states}`,
  ];
  return joined(parts, ", ");
}

function cardList(id, incidents) {
  const list = (some) => el("ul.incidents", {}, some.map(incidentCard));
  const rest = incidents.slice(CARDS_IN_SIGHT);
  const summary = joined(
    rest.slice(0, 3).map((incident) => incident.kinds[0]),
    ", ",
  );
  const more =
    rest.length && folded(`${id}-rest`, [`${rest.length} more: `, summary, rest.length > 3 && ", …"], list(rest));
  return el("div", { id }, list(incidents.slice(0, CARDS_IN_SIGHT)), more);
}

function blindSeries() {
  const rows = (one) => cells(link(one.address, one.name), one.sight);
  const summary = `${report.blind.length} blind series: the history can miss a change that matters`;
  return folded("blind", summary, growingTable("blind-series", ["Series", "Its history"], report.blind, rows));
}

export function nightSummary() {
  const open = report.incidents.filter((incident) => incident.status !== "dismissed");
  const [standing, elsewhere] = [open.filter(({ branch }) => !branch), open.filter(({ branch }) => branch)];
  const dismissed = report.incidents.filter((incident) => incident.status === "dismissed");
  const newest = report.environments
    .map(({ run }) => report.runs[run])
    .sort((a, b) => a.time - b.time)
    .at(-1);
  const hardware = [...new Set(report.environments.map((environment) => environment.hardware))];
  const calm = report.tally
    ? "No series has an open regression or failure."
    : "The default branch has nothing to judge yet.";
  return el(
    "div.night",
    {},
    el(
      "div.lead",
      {},
      el(
        "p.eyebrow",
        {},
        joined([newest?.time && `Night of ${day(newest.time)}`, hardware.length === 1 && hardware[0]]),
      ),
      heading(answer(standing)),
      el("p.quiet", { id: "tally" }, report.tally && `Series: ${report.tally}`),
    ),
    el("ul.environments.card", { "aria-label": "Environments" }, report.environments.map(environmentRow)),
    el(
      "div.news",
      {},
      standing.length ? cardList("incidents", standing) : el("p.card.quiet", {}, calm),
      report.blind.length && blindSeries(),
      elsewhere.length && section("On other branches", cardList("branches", elsewhere)),
      dismissed.length &&
        folded("dismissed", `${dismissed.length} dismissed by triage`, cardList("cleared", dismissed)),
    ),
  );
}
