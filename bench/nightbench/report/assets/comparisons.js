// The comparisons: their cards on the first page, their list, and those that measured a night again.

import { growingTable, link } from "./address.js";
import { caseById, report } from "./data.js";
import { cells, el, joined } from "./dom.js";
import { arrows, badge, cameWith, capitalised, flagNotes, moment, whatMoved } from "./words.js";

const MOST_CARDS = 3;
const SAME_NIGHT = 6 * 3600;

export function sideNames({ sides, names }) {
  return sides.map((side, number) => names?.[number] ?? side.about).join(" → ");
}

/** `triage` measures two stored runs again, side by side. An incident or a case's page tells of those. */
function isOfTriage(one) {
  if (one.bisection) return false;
  return one.repeats.every(Boolean) || report.incidents.some(({ comparison }) => comparison === one.id);
}

/** A finding stands until the same sides were compared again, and that decided as much about the same series. */
function isOutdated(one, all) {
  const again = all
    .filter(({ topic, time }) => topic === one.topic && time > one.time)
    .flatMap(({ verdicts }) => verdicts);
  const bad = one.verdicts.filter(({ tone }) => ["bad", "warn"].includes(tone));
  const settles = (old, now) => now.verdict !== "inconclusive" || (old.verdict === "inconclusive" && now.looks);
  const isAnswered = (old) =>
    again.some(
      (now) =>
        now.title === old.title && (!bad.length || ([null, now.metric].includes(old.metric) && settles(old, now))),
    );
  return again.length > 0 && (bad.length ? bad : one.verdicts).every(isAnswered);
}

/** Those since the last night, the worst first. */
export function currentComparisons(lastNight) {
  const own = report.comparisons.filter((one) => one.finding && !isOfTriage(one));
  const since = Math.max(lastNight, own[0]?.time) - SAME_NIGHT;
  const rank = ({ tone, leads }) => ["bad", "warn", "accent", leads && "good", "plain", "good"].indexOf(tone);
  return own
    .filter((one) => one.time > since && !isOutdated(one, own))
    .sort((a, b) => rank(a) - rank(b))
    .slice(0, MOST_CARDS);
}

/** The verdicts of pairs on one line and metric, the newest first, each with the two nights that were measured. */
export function pairedNights(address) {
  const one = caseById.get(address.case);
  const line = one?.lines.findLast(({ setting }) => report.settings[setting].id === address.env);
  const runs = new Set(report.axes[line?.axis]?.map((number) => report.runs[number].id));
  return report.comparisons
    .filter(({ repeats }) => repeats?.every(Boolean) && runs.has(repeats[1]))
    .flatMap(({ id, time, repeats, verdicts }) =>
      verdicts
        .filter((verdict) => verdict.suite === one.suite && verdict.case === one.name)
        .filter((verdict) => verdict.metric === address.metric)
        .map((verdict) => ({ id, time, repeats, verdict })),
    );
}

/** What the finding rests on, why, and the way to go on. */
export function findingLines(one) {
  const { leads = [], interrupted, resume, tally } = one;
  return [
    one.culprit && el("p", {}, cameWith(one)),
    leads.map((lead) => [
      el("p", {}, joined([whatMoved(lead), lead.levels && lead.reason])),
      lead.cause && el("p.quiet", {}, `Cause: ${arrows(lead.cause)}`),
    ]),
    flagNotes(leads[0]?.flags ?? []),
    el("p.quiet", {}, tally),
    interrupted && el("p", {}, badge("interrupted", "warn"), ` ${interrupted}`),
    resume && el("p.quiet", {}, "Add pairs with ", el("code", {}, resume)),
  ];
}

export function comparisonCard(one) {
  const title = el("h3", {}, link({ comparison: one.id }, capitalised(one.finding)));
  const about = el("p.quiet", {}, joined([`Comparison of ${sideNames(one)}`, moment(one.time)]));
  return el(`li.card.incident.is-${one.tone}`, {}, el("div", {}, title, about, findingLines(one)));
}

export function comparisonList() {
  const row = (one) => {
    const state = one.interrupted && [" ", badge("interrupted", "warn")];
    const found = one.finding && [el(`span.${one.tone}`, {}, one.finding), state, el("p.quiet", {}, one.tally)];
    return cells(link({ comparison: one.id }, sideNames(one)), moment(one.time), found);
  };
  return growingTable("comparisons", ["Base → head", "Measured", "Finding"], report.comparisons, row, 10);
}
