// Numbers and dates as text, as in the terminal. A verdict's words and figures come ready-made. All times are in UTC.

import { el, folded, joined } from "./dom.js";

export function figure(value) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-4)) return Number(value.toPrecision(4)).toExponential();
  return value.toLocaleString("en", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
}

/** The unit in which to write these values, and what to multiply them by. Less than 1 GB is written in MB. */
export function readable(values, unit) {
  const isSmall = unit?.split("/")[0] === "GB" && values.every((value) => Math.abs(value) < 1);
  return isSmall ? [unit.replace("G", "M"), 1000] : [unit, 1];
}

export function amount(value, stored) {
  const [unit, factor] = readable([value], stored);
  return value === null ? "" : `${figure(value * factor)} ${unit}`.trim();
}

export function percent(ratio) {
  if (!(ratio > 0 && Number.isFinite(ratio))) return "";
  const size = Math.abs(100 * (ratio - 1)).toFixed(1);
  if (ratio >= 11) return ratio < 1e4 ? `+${figure(100 * (ratio - 1))}%` : `${figure(ratio)}x`;
  return `${ratio < 1 && Number(size) ? "-" : "+"}${size}%`;
}

export function day(seconds) {
  return new Date(seconds * 1000).toISOString().slice(0, 10);
}

export function clock(seconds) {
  return new Date(seconds * 1000).toISOString().slice(11, 16);
}

export function moment(seconds) {
  return `${day(seconds)} ${clock(seconds)} UTC`;
}

export function dayOf(run) {
  return run.time === null ? `run ${run.id}` : day(run.time);
}

export function shortSha(sha) {
  return sha?.slice(0, 10) ?? "unknown";
}

export function counted(number, thing) {
  return `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;
}

export function capitalised(text) {
  return text[0].toUpperCase() + text.slice(1);
}

export function arrows(text) {
  return text.replaceAll(" -> ", " → ");
}

/** The first few changes, and the others in a fold. */
export function changeList(id, changes, inSight) {
  const [first, rest] = [changes.slice(0, inSight), changes.slice(inSight)].map((some) => some.map(arrows));
  const others = rest.map((text) => el("p", {}, text));
  const items = first.map((text, index) => el("span.item", {}, text, index < first.length - 1 && ","));
  return [joined(items, " "), rest.length && folded(id, `and ${rest.length} more`, others)];
}

export function badge(text, tone = "plain") {
  return el(`span.badge.${tone}`, {}, text);
}

export function verdictBadge({ label, looks, tone }) {
  return badge(looks ? `${label}: ${looks}` : label, tone);
}

export function flagNotes(flags) {
  return flags.map(([name, text]) => el("p", {}, badge(name, "warn"), ` ${text}`));
}

/** As in "time 10 ms → 12 ms". Without figures, the reason tells what happened. */
export function whatMoved({ metric, levels, reason }) {
  return levels ? `${metric} ${levels}` : reason;
}

/** What a bisection blames. */
export function cameWith({ culprit, subject, files }) {
  const place = files.length && [" · in ", el("code", {}, files.join(", "))];
  return ["Came with ", el("b", {}, arrows(culprit)), subject && `: ${subject}`, place];
}

/** The unit stands beside the figures, or on the chart's axis. */
export function metricTitle({ metric, better }) {
  return better ? `${metric}, ${better} is better` : metric;
}
