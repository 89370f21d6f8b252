// Finds the cases that have every word of a query.

import { report } from "./data.js";

const searchTexts = new Map();

function lineWords(line) {
  const notes = [...new Set(Object.values(line.notes))].map((number) => report.notes[number]);
  const changed = line.series
    .flatMap((series) => series.shifts)
    .flatMap(({ before, first }) => {
      const earlier = new Set(report.runs[before].packages);
      return report.runs[first].packages
        .filter((number) => !earlier.has(number))
        .map((number) => report.packages[number]);
    });
  return [
    report.settings[line.setting].full,
    line.series.map((series) => series.metric),
    line.verdicts.map((one) => [one.verdict, one.word, one.branch, one.packages, one.muted ? "muted" : ""]),
    notes.map(([status, error, flags]) => [status === "ok" ? "" : status, error, flags.map(([name]) => name)]),
    changed,
  ];
}

function installed(line) {
  return report.runs[report.axes[line.axis].at(-1)].packages.map((number) => report.packages[number]);
}

function textsOf(one) {
  if (!searchTexts.has(one)) {
    const own = [one.title, one.params.map((pair) => pair.join("=")), one.lines.map(lineWords)];
    searchTexts.set(
      one,
      [own, one.lines.map(installed)].map((words) => words.flat(Infinity).join("\n").toLowerCase()),
    );
  }
  return searchTexts.get(one);
}

/** A package finds the cases that shifted when it changed. If there are none, it finds all that have it installed. */
export function matching(cases, query) {
  return query
    .toLowerCase()
    .split(/\s+/)
    .filter(Boolean)
    .reduce((found, word) => {
      const kind = cases.some((one) => textsOf(one)[0].includes(word)) ? 0 : 1;
      return found.filter((one) => textsOf(one)[kind].includes(word));
    }, cases);
}
