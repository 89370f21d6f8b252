// An incident: its card on the first page, and its own page.

import { growingTable, link } from "./address.js";
import { caseById, ownPoints, report } from "./data.js";
import { cells, distinct, el, heading, joined, section } from "./dom.js";
import { sparkline } from "./drawing.js";
import { arrows, badge, counted, dayOf, fromTo, percent, toneOf, verdictBadge } from "./words.js";

function changeAddress(incident, change) {
  const run = change.verdict === "regressed" && incident.first.id;
  return { case: change.case, metric: change.metric, env: change.env, run };
}

// A stored incident outlives the runs of its cases.
function lineOfChange(change) {
  return caseById.get(change.case)?.lines.findLast((line) => report.settings[line.setting].id === change.env);
}

function incidentTitle({ kinds, changes }) {
  const cases = distinct(changes.map((change) => change.title));
  const what = kinds.join(" and ");
  const which = cases.length === 1 ? changes[0].title : counted(cases.length, "case");
  const size = percent(changes[0].ratio);
  return [
    `${what[0].toUpperCase()}${what.slice(1)}: ${which}`,
    size && `, ${changes.length > 1 ? "up to " : ""}${size}`,
  ];
}

function placeAndTime(incident) {
  const since = `${incident.gradual ? "Gradually since" : "Since"} ${dayOf(incident.first)}`;
  return joined(
    [
      since,
      incident.environment && `in ${incident.environment}`,
      incident.branch && el("b", {}, `on ${incident.branch}`),
    ],
    " ",
  );
}

function worstChange({ changes }) {
  const [worst] = changes;
  const isOneCase = changes.every((change) => change.case === worst.case);
  const what = fromTo(worst) ? `${worst.metric} ${fromTo(worst)}` : worst.reason;
  return [!isOneCase && fromTo(worst) && `${worst.title}: `, what];
}

function whatChanged(incident) {
  if (incident.culprit)
    return ["Came with ", el("b", {}, arrows(incident.culprit)), incident.subject && `: ${incident.subject}`];
  if (incident.likelyMachine) return "Likely the machine: nearly all cases moved, and no package or commit changed";
  const commits = incident.commits?.map((sha) => sha?.slice(0, 7) ?? "unknown").join(" → ");
  const changed = joined([arrows(incident.packages), commits && `commit ${commits}`], ", ");
  return changed.length && ["Changed: ", changed];
}

function triageBadge({ status }) {
  return status && badge(status, ["confirmed", "explained"].includes(status) ? "accent" : "plain");
}

export function incidentCard(incident) {
  const [worst] = incident.changes;
  const line = lineOfChange(worst);
  const tone = incident.status === "dismissed" || incident.branch ? "plain" : toneOf(worst);
  const changed = whatChanged(incident);
  // Once the incident has ended, the rest of its address still leads to its worst case.
  const address = { incident: incident.id, ...changeAddress(incident, worst) };
  return el(
    `li.card.incident.is-${tone}`,
    {},
    el(
      "div",
      {},
      el(
        "h3",
        {},
        link(address, incidentTitle(incident)),
        " ",
        triageBadge(incident),
        line?.detail?.log && badge("has a log"),
      ),
      el("p.clamp", {}, joined([placeAndTime(incident), worstChange(incident)])),
      changed && el("p.quiet.clamp", {}, changed),
      incident.cause && el("p.quiet.clamp", {}, `Cause: ${incident.cause}`),
    ),
    line && worst.ratio && !incident.branch && sparkline(ownPoints(line, worst.metric), tone, 150, 48),
  );
}

function changeRow(incident, change) {
  const name = link(changeAddress(incident, change), change.title, change.metric && `: ${change.metric}`);
  const note = [
    change.verdict !== "regressed" && change.reason,
    " ",
    lineOfChange(change)?.detail?.log && badge("has a log"),
  ];
  return cells([name, el("p.quiet", {}, note)], verdictBadge(change), fromTo(change), percent(change.ratio));
}

export function incidentView(incident) {
  const hasPairs = report.comparisons.some(({ id }) => id === incident.comparison);
  const found = incident.findings
    ? el("pre", {}, arrows(incident.findings))
    : el(
        "p.quiet",
        {},
        "Nothing yet. ",
        el("code", {}, "nightbench triage"),
        " measures it again, and looks for its cause.",
      );
  return [
    el("p.eyebrow", {}, `Incident ${incident.id} `, triageBadge(incident)),
    heading(incidentTitle(incident)),
    el("p", {}, joined([placeAndTime(incident), worstChange(incident)])),
    section(
      "What changed with it",
      el(
        "div.card",
        {},
        incident.details.map((text) => el("p", {}, arrows(text))),
      ),
    ),
    section(
      "What triage found",
      found,
      hasPairs && el("p", {}, link({ comparison: incident.comparison }, "See the pairs")),
    ),
    section(
      "Its series",
      growingTable("series", ["Series", "Verdict", "Values", "Change"], incident.changes, (change) =>
        changeRow(incident, change),
      ),
    ),
  ];
}
