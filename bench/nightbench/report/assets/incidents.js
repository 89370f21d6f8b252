// An incident: its card on the first page, and its own page.

import { growingTable, link } from "./address.js";
import { caseById, ownPoints, report } from "./data.js";
import { cells, el, groupedBy, heading, joined, section } from "./dom.js";
import { sparkline } from "./drawing.js";
import { arrows, badge, cameWith, capitalised, changeList, dayOf, shortSha, whatMoved } from "./words.js";

const PACKAGES_ON_A_CARD = 3;

function changeAddress(incident, change) {
  const run = ["regressed", "changed"].includes(change.verdict) && incident.first.id;
  return { case: change.case, metric: change.metric, env: change.env, run };
}

// A stored incident outlives the runs of its cases.
function lineOfChange(change) {
  return caseById.get(change.case)?.lines.findLast((line) => report.settings[line.setting].id === change.env);
}

function logLink(change) {
  const detail = change.verdict === "failed" && lineOfChange(change)?.details.find(({ log }) => log);
  return detail && link({ case: change.case, env: change.env, run: detail.run, at: "log" }, "log");
}

function placeAndTime(incident) {
  const hasSeveralMachines = report.environments.some(({ hardware }) => hardware !== incident.machine);
  const since = `${incident.gradual ? "Gradually since" : "Since"} ${dayOf(incident.first)}`;
  return joined(
    [
      since,
      incident.environment && `in ${incident.environment}`,
      hasSeveralMachines && incident.machine && `on ${incident.machine}`,
      incident.branch && el("b", {}, `on ${incident.branch}`),
    ],
    " ",
  );
}

/** A line for the worst of each kind, so that a failure hides no slowdown. */
function worstChanges(incident) {
  const isOneCase = incident.changes.every((change) => change.title === incident.changes[0].title);
  return [...groupedBy(incident.changes, (change) => change.word).values()].map(([worst], index) => {
    const what = [!isOneCase && `${worst.title}: `, whatMoved(worst)];
    return el("p.clamp", {}, joined([!index && placeAndTime(incident), logLink(worst), what]));
  });
}

function whatChanged(incident) {
  if (incident.culprit) return cameWith(incident);
  if (incident.likelyMachine) return "Likely the machine: nearly all cases moved, and no package or commit changed";
  const commits = incident.commits ? [`commit ${incident.commits.map(shortSha).join(" → ")}`] : [];
  const changes = [...commits, ...incident.packages];
  return (
    changes.length && ["Changed: ", changeList(`with-${incident.id}`, changes, commits.length + PACKAGES_ON_A_CARD)]
  );
}

function triageBadge({ status }) {
  return status && badge(status, ["confirmed", "explained"].includes(status) ? "accent" : "plain");
}

export function incidentCard(incident) {
  const [worst] = incident.changes;
  const drawn = !incident.branch && incident.changes.find((change) => change.change && lineOfChange(change));
  const tone = incident.status === "dismissed" || incident.branch ? "plain" : worst.tone;
  // Once the incident has ended, the rest of its address still leads to its worst case.
  const address = { incident: incident.id, ...changeAddress(incident, worst) };
  return el(
    `li.card.incident.is-${tone}`,
    {},
    el(
      "div",
      {},
      el("h3", {}, link(address, capitalised(incident.title)), " ", triageBadge(incident)),
      worstChanges(incident),
      el("div.quiet", {}, whatChanged(incident)),
      incident.cause && el("p.quiet.clamp", {}, `Cause: ${incident.cause}`),
    ),
    drawn && sparkline(ownPoints(lineOfChange(drawn), drawn.metric), tone, 150, 48),
  );
}

function changeRow(incident, change) {
  const name = link(changeAddress(incident, change), change.title, change.metric && `: ${change.metric}`);
  const notes = [joined([logLink(change), change.reason]), change.cause !== change.reason && change.cause];
  const below = notes.map((note) => el("p.quiet", {}, note));
  return cells([name, below], badge(change.word, change.tone), change.levels, change.change);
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
    heading(capitalised(incident.title)),
    worstChanges(incident),
    section(
      "What changed with it",
      el(
        "div.card",
        {},
        incident.packages.length && el("div", {}, "Packages that differ: ", changeList("differ", incident.packages, 8)),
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
