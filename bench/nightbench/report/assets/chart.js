// A chart that the mouse, a finger and the keyboard can all read.
//
// `lines`: each has a `colour` and `points` of {x, y, mark}, in the order of x. A failure's y is null.
// A line is not drawn across a failure, nor across more than its `longestGap`. It may be `loose` dots, or `faint`.
// `ticks(range, most)` labels the horizontal axis, `xTitle` names it and `range` limits it. `unit` is the other's.
// `rules` are labelled vertical lines, and `level` is a horizontal one.
// `show(point)` is told of each point that is pointed at, `pick(point)` of one that is chosen, `zoom(range)` of a drag.

import { el, fill, svg } from "./dom.js";
import { drawChart, marker, stroke } from "./drawing.js";

const SHORTEST_DRAG = 12;

function nearest(candidates, distance) {
  return candidates.reduce((best, one) => (!best || distance(one) < distance(best) ? one : best), null);
}

function afterKey(key, placed, chosen) {
  const lines = placed.filter((points) => points.length);
  if (!lines.length) return null;
  const own = chosen ? placed[chosen.line] : lines[0];
  const steps = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };
  const place = chosen ? own.indexOf(chosen) : own.length;
  if (key in steps) return own[Math.max(0, Math.min(own.length - 1, place + steps[key]))];
  const turn = { ArrowUp: -1, ArrowDown: 1 }[key];
  const other = turn && lines.at((lines.indexOf(own) + turn) % lines.length);
  return other && nearest(other, (one) => Math.abs(one.x - (chosen ?? own.at(-1)).x));
}

class Chart {
  constructor(options) {
    this.options = options;
    this.picked = options.picked;
    this.drawn = { placed: [] }; // a key or the pointer may come before the first drawing
    this.cursor = svg("circle", { class: "cursor", r: 7 });
    this.band = svg("rect", { class: "band", y: 0, width: 0, height: options.height });
    this.canvas = svg("svg", { width: "100%", height: options.height, "aria-hidden": "true" });
    const attributes = {
      id: options.id,
      tabindex: 0,
      role: "application",
      "aria-label": `${options.title}. The arrow keys move between its points.`,
      onkeydown: (event) => this.press(event),
      onpointerdown: (event) => this.begin(event),
      onpointermove: (event) => this.move(event),
      onpointerup: (event) => this.end(event),
      onpointercancel: () => this.rest(),
      onpointerleave: () => this.rest(),
    };
    this.node = el("div.chart", attributes, this.canvas);
    new ResizeObserver(() => this.draw()).observe(this.node);
  }

  draw() {
    if (!this.node.clientWidth) return;
    this.drawn = drawChart(this.options, this.node.clientWidth, this.options.height);
    fill(this.canvas, this.drawn.nodes, this.band, this.cursor);
    this.mark(this.chosen());
  }

  chosen() {
    return this.drawn.placed.flat().find(({ point }) => point === this.picked);
  }

  mark(placed) {
    this.cursor.setAttribute("visibility", placed ? "visible" : "hidden");
    if (placed) this.cursor.setAttribute("transform", `translate(${placed.x} ${placed.y})`);
  }

  show(placed) {
    const point = placed?.point ?? this.picked;
    this.mark(placed);
    if (point && point !== (this.shown ?? this.options.picked)) this.options.show(point);
    this.shown = point;
  }

  pick(placed) {
    this.picked = placed.point;
    this.show(placed);
    this.options.pick?.(placed.point);
  }

  pixelOf(event) {
    const box = this.node.getBoundingClientRect();
    return [event.clientX - box.left, event.clientY - box.top];
  }

  under(event) {
    const [x, y] = this.pixelOf(event);
    return nearest(this.drawn.placed.flat(), (one) => Math.hypot(3 * (one.x - x), one.y - y));
  }

  press(event) {
    if (!this.drawn.nodes) this.draw();
    const next =
      !(event.altKey || event.ctrlKey || event.metaKey) && afterKey(event.key, this.drawn.placed, this.chosen());
    if (!next) return;
    event.preventDefault();
    this.pick(next);
  }

  begin(event) {
    if (event.button) return;
    [this.dragStart] = this.pixelOf(event);
    this.node.setPointerCapture(event.pointerId);
  }

  dragged(event) {
    const ends = [this.dragStart, this.pixelOf(event)[0]].sort((a, b) => a - b);
    return this.options.zoom && this.dragStart !== undefined && ends[1] - ends[0] >= SHORTEST_DRAG && ends;
  }

  move(event) {
    const ends = this.dragged(event);
    this.band.setAttribute("x", ends ? ends[0] : 0);
    this.band.setAttribute("width", ends ? ends[1] - ends[0] : 0);
    // A finger that moves may be about to scroll the page.
    if (!ends && event.pointerType !== "touch") this.show(this.under(event));
  }

  end(event) {
    if (this.dragStart === undefined) return;
    const [ends, placed] = [this.dragged(event), this.under(event)];
    if (ends) this.options.zoom(ends.map(this.drawn.x.invert));
    else if (placed) this.pick(placed);
    this.rest();
  }

  rest() {
    this.dragStart = undefined;
    this.band.setAttribute("width", 0);
    this.show(this.chosen());
  }
}

export function chart(options) {
  return new Chart({ height: 320, ...options }).node;
}

/** With a line of text below it, for the point that is pointed at. */
export function chartWithReadout(options, describe, resting = "") {
  const readout = el("p.readout", { "aria-live": "polite" }, options.picked ? describe(options.picked) : resting);
  return [chart({ ...options, show: (point) => fill(readout, describe(point)) }), readout];
}

/** `kind` is a line's colour, or the name of a mark. */
export function legendEntry(text, kind) {
  const sign = typeof kind === "number" ? stroke("M0 6h18", kind) : marker(kind, 9, 6, "var(--quiet)");
  return el("span.key", {}, svg("svg", { width: 18, height: 12, "aria-hidden": "true" }, sign), text);
}
