// Axes: each maps values to pixels, and has ticks with their labels.

import { clock, day, figure } from "./words.js";

const SECONDS_A_DAY = 86400;
const TIME_STEPS = [
  60,
  300,
  900,
  3600,
  3 * 3600,
  12 * 3600,
  ...[1, 2, 7, 14, 30, 61, 122, 365, 730].map((days) => days * SECONDS_A_DAY),
];

export function extent(values) {
  return values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);
}

function multiples(step, [low, high]) {
  const first = Math.ceil(low / step);
  return Array.from(
    { length: Math.max(0, Math.floor(high / step) - first + 1) },
    (_, index) => (first + index) * step + 0,
  );
}

function roundStep([low, high], most) {
  const power = 10 ** Math.floor(Math.log10((high - low) / most));
  return power * [1, 2, 5, 10].find((factor) => factor === 10 || (high - low) / (factor * power) <= most);
}

function tickLabel(value) {
  const isLong = Math.abs(value) >= 1e7 && Math.abs(value) < 1e15;
  return isLong ? value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 }) : figure(value);
}

export function numberTicks(range, most) {
  return multiples(roundStep(range, most), range).map((value) => [value, tickLabel(value)]);
}

export function timeTicks(range, most) {
  const step = TIME_STEPS.find((seconds) => (range[1] - range[0]) / seconds <= most) ?? roundStep(range, most);
  const label = (time) => (step < SECONDS_A_DAY && time % SECONDS_A_DAY ? clock(time) : day(time));
  return multiples(step, range).map((time) => [time, label(time)]);
}

function logTicks([low, high], most) {
  const powers = multiples(1, [Math.floor(Math.log10(low)), Math.log10(high)]);
  const values = powers.flatMap((power) => (powers.length > 3 ? [1] : [1, 2, 5]).map((factor) => factor * 10 ** power));
  const inside = values.filter((value) => value >= low && value <= high);
  const stride = Math.ceil(inside.length / (most + 2));
  return inside.filter((_, index) => index % stride === 0).map((value) => [value, tickLabel(value)]);
}

export function scale([low, high], [start, end], isLog = false) {
  const [there, back] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const slope = (end - start) / (there(high) - there(low));
  const toPixel = (value) => start + (there(value) - there(low)) * slope;
  return Object.assign(toPixel, { invert: (pixel) => back(there(low) + (pixel - start) / slope) });
}

/** It fits these values, but never magnifies less than 4% of them to the whole height, where noise would look like news. */
export function valueAxis(values, pixels, most) {
  const [low, high] = values.length ? extent(values) : [0, 1];
  const isLog = low > 0 && high / low > 30;
  const margin = Math.max(0.08 * (high - low), (0.04 * Math.abs(high) - (high - low)) / 2) || 1;
  const range = isLog ? [low / 1.2, high * 1.2] : [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
  const ticks = values.length ? (isLog ? logTicks : numberTicks)(range, most) : [];
  return { at: scale(range, pixels, isLog), ticks };
}
