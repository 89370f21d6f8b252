// Finds the lines, each one case in one environment, that a query or a link from the night's counts asks for.

import { hasFailed, pointAt, report } from "./data.js";
import { dayOf } from "./words.js";

const eventTexts = new Map();
const runTexts = new Map();

function asText(words) {
  return words.flat(Infinity).filter(Boolean).join("\n").toLowerCase();
}

function remembered(cache, key, make) {
  if (!cache.has(key)) cache.set(key, make());
  return cache.get(key);
}

function runWords(number) {
  const run = report.runs[number];
  return run && [dayOf(run), run.sha];
}

function shiftWords({ word, before, first }) {
  const earlier = new Set(report.runs[before].packages);
  const changed = report.runs[first].packages.filter((number) => !earlier.has(number));
  return [word, runWords(first), changed.map((number) => report.packages[number])];
}

/** Its names, and all that has happened to it. */
function eventsOf(one, line) {
  const notes = Object.entries(line.notes).map(([place, number]) => {
    const [status, error, flags] = report.notes[number];
    return [status !== "ok" && status, error, flags.map(([name]) => name), runWords(report.axes[line.axis][place])];
  });
  return asText([
    [one.title, one.params.map((pair) => pair.join("=")), report.settings[line.setting].full, notes],
    line.series.map((series) => [series.metric, series.shifts.map(shiftWords)]),
    line.verdicts.map((each) => [
      each.label,
      each.word,
      each.verdict !== "same" && each.reason,
      each.branch,
      each.packages,
      each.cause,
      runWords(each.since),
    ]),
  ]);
}

function runsOf(axis) {
  const installed = report.runs[axis.at(-1)].packages.map((number) => report.packages[number]);
  return asText([installed, axis.map((number) => [runWords(number), report.runs[number].id])]);
}

export function allLines() {
  return report.cases.flatMap((one) => one.lines.map((line) => ({ one, line })));
}

/** A package, a date or a commit finds what changed with it. If nothing did, it finds all that ran with it. */
export function matching(lines, query) {
  const events = ({ one, line }) => remembered(eventTexts, line, () => eventsOf(one, line));
  const runs = ({ line }) => remembered(runTexts, line.axis, () => runsOf(report.axes[line.axis]));
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  return words.reduce((found, word) => {
    const textOf = lines.some((each) => events(each).includes(word)) ? events : runs;
    return found.filter((each) => textOf(each).includes(word));
  }, lines);
}

/** The lines that ran in an environment's last night, which may be several runs, each with what it gave. */
export function lastNight(environment) {
  const places = report.axes.map((axis) => axis.findLastIndex((number) => environment.night.includes(number)));
  return allLines()
    .filter(({ line }) => places[line.axis] >= 0)
    .map(({ one, line }) => {
      const point = pointAt(line, places[line.axis]);
      return {
        one,
        line,
        outcomes: [hasFailed(point) ? "failed" : point.status, ...point.flags.map(([name]) => name)],
      };
    });
}
