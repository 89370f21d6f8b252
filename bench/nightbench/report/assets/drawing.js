// Draws a chart as SVG. chart.js says what a chart is made of, and makes it answer to the user.

import { svg } from "./dom.js";
import { extent, scale, valueAxis } from "./scales.js";
import { readable } from "./words.js";

const LETTER_WIDTH = 6.8;
const LANE_HEIGHT = 16;
const MOST_LANES = 3;
const DASH = 10; // pixels
const DOT_ROOM = 5; // pixels; where plain points lie closer, only their line is drawn

export function colour(number) {
  return `var(--line-${number % 8})`;
}

/** Once the colours are used up, dashes tell lines apart. */
export function stroke(d, number, dashes = [null, "6 3", "2 3"][Math.floor(number / 8) % 3]) {
  return svg("path", { class: "stroke", d, color: colour(number), "stroke-dasharray": dashes });
}

export function marker(kind, x, y, paint, wider = 0) {
  const common = { class: `mark ${kind}`, color: paint, transform: `translate(${x.toFixed(1)} ${y.toFixed(1)})` };
  const shapes = { failed: "M-4-4l8 8m0-8l-8 8", skipped: "M-4 0h8", branch: "M0-5l5 5-5 5-5-5z" };
  return kind in shapes
    ? svg("path", { ...common, d: shapes[kind] })
    : svg("circle", { ...common, r: wider + (kind === "dot" ? 2.4 : 3.4) });
}

/** A null among the places lifts the pen. */
function polyline(places) {
  const step = (place, index) =>
    place && `${places[index - 1] ? "L" : "M"}${place.map((at) => at.toFixed(1)).join(" ")}h0`;
  return places.map(step).join("");
}

function label(text, x, y, anchor, more = {}) {
  return svg("text", { x, y, "text-anchor": anchor, ...more }, text);
}

/** Labels that would overlap go into lanes above each other. The first ones get their room first. */
function inLanes(rules, x, left, width) {
  const lanes = Array.from({ length: MOST_LANES }, () => []);
  return rules.map((rule) => {
    const size = rule.label.length * LETTER_WIDTH + 8;
    const start = Math.max(left, Math.min(x(rule.x) - size / 2, width - size));
    const lane = lanes.findIndex((taken) => taken.every(([from, to]) => to <= start || from >= start + size));
    lanes[lane]?.push([start, start + size]);
    return { ...rule, lane, middle: start + size / 2 };
  });
}

function xLabels(ticks, x, width, y) {
  let free = 0;
  return ticks.map(([value, text]) => {
    const half = (text.length * LETTER_WIDTH) / 2;
    const middle = Math.min(x(value), width - half);
    if (middle - half < free || x(value) - middle > half / 2 + 4) return null;
    free = middle + half + 8;
    return label(text, middle, y, "middle");
  });
}

/** Whether one line would hide much of the other. */
function coincide(placed, other) {
  const heights = new Map(other.map(({ x, y }) => [Math.round(x / 12), y]));
  const hidden = placed.filter(({ x, y }) => Math.abs(heights.get(Math.round(x / 12)) - y) < 2);
  return hidden.length > placed.length / 4;
}

/** Lines that coincide take turns: each leaves gaps for those below it. Lone dots become rings. */
function drawLine(line, index, all, room) {
  const placed = all[index];
  const own = placed.filter(({ point }) => point.mark !== "branch");
  const places = own.flatMap(({ point, x, y }, at) => {
    const isAfterGap = point.x - own[at - 1]?.point.x > line.longestGap;
    return point.y === null ? [null] : [...(isAfterGap ? [null] : []), [x, y]];
  });
  const [below, above] = [all.slice(0, index), all.slice(index + 1)].map(
    (others) => others.filter((other) => coincide(own, other)).length,
  );
  const dashes = below ? `${DASH * (above + 1)} ${DASH * below}` : undefined;
  const isLone = line.loose || own.length === 1;
  const hasDots = isLone || (own.length * DOT_ROOM < room && !(below || above));
  return svg(
    "g",
    { class: line.faint ? "line faint" : "line" },
    !line.loose && stroke(polyline(places), line.colour, dashes),
    placed.map(
      ({ point, x, y }) =>
        (point.mark || hasDots) && marker(point.mark ?? "dot", x, y, colour(line.colour), isLone ? 2 * above : 0),
    ),
  );
}

/** Returns the nodes, each line's visible points with their pixels, and the horizontal scale. */
export function drawChart(chart, width, height) {
  const [from, to] = chart.range ?? extent(chart.lines.flatMap((line) => line.points.map((point) => point.x)));
  const range = from < to ? [from, to] : [from - 1, to + 1];
  const visible = chart.lines.map((line) => line.points.filter((point) => point.x >= from && point.x <= to));
  const stored = [...visible.flat(), chart.level].flatMap((point) => point?.y ?? []);
  const [unit, factor] = readable(stored, chart.unit);
  const values = stored.map((value) => value * factor);
  const hasStrip = visible.flat().some((point) => point.y === null);
  const isAnyFailed = visible.flat().some((point) => point.mark === "failed");
  const tickCount = height > 200 ? 6 : 4;
  const longest = Math.max(
    hasStrip ? 7 : 2,
    Math.min(10, unit?.length ?? 0),
    ...valueAxis(values, [0, 1], tickCount).ticks.map(([, text]) => text.length),
  );
  const left = longest * LETTER_WIDTH + 10;
  const x = scale(range, [left + 10, width - 12], chart.isLog);
  const rules = inLanes(
    (chart.rules ?? []).filter((rule) => rule.x >= from && rule.x <= to),
    x,
    left,
    width,
  );
  const top = 8 + LANE_HEIGHT * (1 + Math.max(unit ? 0 : -1, ...rules.map((rule) => rule.lane)));
  // A failure has no value, so it lies on a strip of its own, above the scale.
  const [strip, bottom] = [top + 8, height - (chart.xTitle ? 38 : 24)];
  const y = valueAxis(values, [bottom, hasStrip ? strip + 22 : top], tickCount);
  const heightOf = (value) => y.at(value * factor);
  const placed = visible.map((points, line) =>
    points.map((point) => ({ point, line, x: x(point.x), y: point.y === null ? strip : heightOf(point.y) })),
  );
  const nodes = [
    hasStrip && svg("rect", { class: "strip", x: left, y: strip - 9, width: width - left, height: 18, rx: 4 }),
    hasStrip && label(isAnyFailed ? "failed" : "not run", left - 6, strip + 4, "end"),
    y.ticks.map(([value, text]) => [
      svg("path", { class: "grid", d: `M${left} ${y.at(value)}H${width}` }),
      label(text, left - 6, y.at(value) + 4, "end", { class: "y" }),
    ]),
    xLabels(chart.ticks(range, Math.max(2, (width - left) / 100)), x, width, bottom + 18),
    unit && label(unit, 0, top - 11, "start", { class: "unit" }),
    chart.xTitle && label(chart.xTitle, (left + width) / 2, height - 5, "middle", { class: "unit" }),
    chart.level && [
      svg("path", {
        class: "rule level",
        color: colour(chart.level.colour),
        d: `M${left} ${heightOf(chart.level.y)}H${width}`,
      }),
      label(chart.level.label, width, heightOf(chart.level.y) - 5, "end"),
    ],
    rules.map((rule) => [
      svg("path", { class: "rule", color: colour(rule.colour), d: `M${x(rule.x)} ${top - 4}V${bottom}` }),
      rule.lane >= 0 &&
        label(rule.label, rule.middle, top - 9 - LANE_HEIGHT * rule.lane, "middle", {
          class: "shift",
          color: colour(rule.colour),
        }),
    ]),
    chart.lines.map((line, index) => drawLine(line, index, placed, width - left)),
  ];
  return { nodes, placed, x };
}

/** A series' last runs in a few pixels, with no axes. */
export function sparkline(points, tone, width, height) {
  const recent = points.filter((point) => point.value !== null || point.status !== "ok").slice(-60);
  const values = recent.flatMap((point) => point.value ?? []);
  const x = scale([0, recent.length - 1], [3, width - 3]);
  const [low, high] = extent(values);
  const margin = Math.max(0, 0.15 * Math.abs(high) - (high - low)) / 2 || Number(low === high);
  const y = scale([low - margin, high + margin], [height - 3, 3]);
  const d = polyline(recent.map(({ value }, index) => (value === null ? null : [x(index), y(value)])));
  const path = values.length > 1 && svg("path", { class: "stroke", d });
  return svg("svg", { class: `spark ${tone}`, width, height, "aria-hidden": "true" }, path);
}
