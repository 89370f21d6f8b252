// Numbers, dates and verdicts as text. All times are in UTC, as in the terminal.

import { el } from "./dom.js";

export function figure(value) {
  const size = Math.abs(value);
  if (size >= 1e15 || (size && size < 1e-4)) return Number(value.toPrecision(4)).toExponential();
  const notation = size >= 1e7 ? "compact" : "standard";
  const digits = size >= 1000 && size < 1e7 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 };
  return value.toLocaleString("en", { notation, ...digits });
}

export function amount(value, unit) {
  return value === null ? "" : `${figure(value)} ${unit}`.trim();
}

export function percent(ratio) {
  if (!(ratio > 0 && Number.isFinite(ratio))) return "";
  return ratio >= 11 ? `${figure(ratio)}x` : `${ratio < 1 ? "-" : "+"}${Math.abs(100 * (ratio - 1)).toFixed(1)}%`;
}

export function fromTo({ base, head, unit }) {
  return base === null || head === null ? "" : `${amount(base, unit)} → ${amount(head, unit)}`;
}

export function sizeOfShift({ base, head }) {
  return (base > 0 && percent(head / base)) || `${figure(base)} → ${figure(head)}`;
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

export function counted(number, thing) {
  return `${number.toLocaleString("en")} ${thing}${number === 1 ? "" : "s"}`;
}

export function arrows(text) {
  return text.replaceAll(" -> ", " → ");
}

export function toneOf({ verdict, muted }) {
  const tones = { changed: "bad", regressed: "bad", failed: "bad", missing: "warn", improved: "good" };
  return (!muted && tones[verdict]) || "plain";
}

export function badge(text, tone = "plain") {
  return el(`span.badge.${tone}`, {}, text);
}

export function verdictBadge(verdict) {
  return badge(verdict.word + (verdict.muted ? " (muted)" : ""), toneOf(verdict));
}

export function metricTitle({ metric, unit, better }) {
  return `${metric}${unit ? ` (${unit})` : ""}${better ? `, ${better} is better` : ""}`;
}
