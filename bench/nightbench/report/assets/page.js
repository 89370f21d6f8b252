"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const PAGE = 60;
let limit = PAGE;

// All text goes in as text nodes.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child !== null && child !== undefined && child !== ""));
  return node;
}

// Plotly reads its labels as a subset of HTML.
const plain = (text) => String(text).replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const badge = (series) => series.verdict && element("span", `badge ${series.verdict}`, series.verdict);
const title = (series) => [series.case, series.metric].filter(Boolean).join(": ");
const percent = (ratio) => `${ratio >= 1 ? "+" : ""}${(100 * (ratio - 1)).toFixed(1)}%`;

function finding(series) {
  if (!series.verdict) return "";
  const interval = series.interval ? ` (${series.interval.map(percent).join(" to ")})` : "";
  return (series.ratio ? `${percent(series.ratio)}${interval}: ` : "") + series.reason;
}

function plot(node, traces, xTitle, yTitle, shapes = [], xType = "-") {
  const axis = (text) => ({
    title: { text: plain(text), standoff: 4 }, gridcolor: colour("grid"), zeroline: false, automargin: true,
    fixedrange: matchMedia("(pointer: coarse)").matches, // a finger on a chart must still scroll the page
  });
  const layout = {
    margin: { l: 8, r: 8, t: 8, b: 8 }, showlegend: false, hovermode: "closest", shapes,
    paper_bgcolor: "transparent", plot_bgcolor: "transparent", font: { color: colour("quiet"), size: 11 },
    hoverlabel: { align: "left", bgcolor: colour("card"), font: { color: colour("text") } },
    xaxis: { ...axis(xTitle), type: xType }, yaxis: axis(yTitle),
  };
  Plotly.newPlot(node, traces, layout, { displayModeBar: false, responsive: true });
}

function drawHistory(node, series) {
  const dated = data.runs.every((run) => run.started);
  const x = (number) => (dated ? new Date(data.runs[number].started).toISOString().slice(0, 23) : Number(data.runs[number].id));
  const hover = (number, first) => [first, data.runs[number].id, ...data.runs[number].about].map(plain).join("<br>");
  const points = ({ runs, values }, mode, marker) => ({
    x: runs.map(x), y: values, mode, marker, hoverinfo: "text", line: { color: colour("line"), width: 1.5 },
    hovertext: runs.map((number, index) => hover(number, `${values[index]} ${series.unit || ""}`)),
  });
  const all = [series.main, series.flagged, series.other].flatMap((group) => group.values);
  const bottom = all.reduce((least, value) => Math.min(least, value), all[0] || 0);
  const failures = {
    x: series.failed.map(x), y: series.failed.map(() => bottom), mode: "markers", hoverinfo: "text",
    marker: { symbol: "x", color: colour("bad"), size: 9 }, hovertext: series.failed.map((number) => hover(number, "failed")),
  };
  const rule = (number, tone) => ({
    type: "line", x0: x(number), x1: x(number), yref: "paper", y0: 0, y1: 1, line: { color: colour(tone), dash: "dash", width: 1 },
  });
  const runs = series.main.runs;
  const shapes = series.levels.map((level) => ({
    type: "rect", x0: x(runs[level.first]), x1: x(runs[level.last]), y0: level.low, y1: level.high,
    fillcolor: colour("band"), line: { width: 0 }, layer: "below",
  }));
  shapes.push(...series.levels.slice(1).map((level) => rule(runs[level.first], "quiet")));
  const since = [...runs, ...series.other.runs].find((number) => data.runs[number].id === series.since);
  if (since !== undefined) shapes.push(rule(since, series.verdict === "improved" ? "good" : "bad"));
  const traces = [
    points(series.main, runs.length > 150 ? "lines" : "lines+markers", { size: 5, color: colour("line") }),
    points(series.flagged, "markers", { symbol: "circle-open", size: 8, color: colour("warn") }),
    points(series.other, "markers", { symbol: "diamond", size: 7, color: colour("quiet") }),
    failures,
  ];
  const direction = series.better ? `${series.better} is better` : "";
  plot(node, traces, "", [series.unit, direction].filter(Boolean).join(", "), shapes, dated ? "date" : "linear");
}

function fillDetail(node, series) {
  const { detail } = series;
  const params = Object.entries(series.params).filter(([, value]) => value !== null);
  node.append(element("p", "quiet", `Run ${detail.run}`));
  node.append(element("p", "quiet", params.map(([key, value]) => `${key}=${JSON.stringify(value)}`).join(" ")));
  for (const [flag, reason] of Object.entries(detail.flags)) node.append(element("p", "missing", `${flag}: ${reason}`));
  if (detail.error) node.append(element("p", "failed", detail.error));
  if (detail.log) node.append(element("pre", "", detail.log));
  const chart = (name) => node.appendChild(element("div", `chart ${name}`));
  if (detail.samples.length) {
    const trace = { y: detail.samples, mode: "markers", marker: { size: 5, color: colour("line") }, hoverinfo: "y" };
    plot(chart("samples"), [trace], `${detail.samples.length} of ${detail.count} samples`, series.unit);
  }
  if (detail.clocks.length) {
    const traces = detail.clocks.map((gpu) => ({ x: gpu.seconds, y: gpu.mhz, mode: "lines+markers", marker: { size: 3 }, hoverinfo: "x+y" }));
    plot(chart("clocks"), traces, "seconds", "SM clock, MHz");
  }
}

// Charts are drawn as they come into view, so that hundreds of series open as fast as a few.
const drawers = new WeakMap();
const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    setTimeout(() => target.isConnected && drawers.get(target)());
  }
}, { rootMargin: "200px" });

function card(series) {
  const chart = element("div", "chart history");
  const node = element("article", "", element("h3", "", badge(series), title(series)));
  node.append(element("p", "quiet", series.where), element("p", "quiet", finding(series)), chart);
  node.id = `series-${series.number}`;
  drawers.set(chart, () => drawHistory(chart, series));
  watcher.observe(chart);
  if (series.detail) {
    const details = node.appendChild(element("details", "", element("summary", "", "Newest run")));
    details.addEventListener("toggle", () => fillDetail(details, series), { once: true });
  }
  return node;
}

function showSeries() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const wanted = byId("verdict").value;
  const matching = data.series.filter((series) => {
    const text = `${title(series)} ${series.where}`.toLowerCase();
    return words.every((word) => text.includes(word)) && (!wanted || series.verdict === wanted);
  });
  watcher.disconnect();
  document.querySelectorAll(".js-plotly-plot").forEach((chart) => Plotly.purge(chart));
  byId("series").replaceChildren(...matching.slice(0, limit).map(card));
  byId("count").textContent = `${matching.length} of ${data.series.length} series`;
  byId("more").hidden = matching.length <= limit;
}

function change(series) {
  const link = element("a", "", title(series));
  link.href = `#series-${series.number}`;
  link.addEventListener("click", () => {
    if (byId(`series-${series.number}`)) return;
    byId("filter").value = byId("verdict").value = "";
    limit = Math.max(limit, series.number + 1);
    showSeries();
  });
  const run = data.runs.find((one) => one.id === series.since);
  const since = run && `Since ${run.started.slice(0, 10) || `run ${run.id}`}`;
  const cause = [since, series.packages, series.where].filter(Boolean).join(" · ");
  return element("li", "", badge(series), link, element("p", "", finding(series)), element("p", "quiet", cause));
}

data.series.forEach((series, number) => { series.number = number; });
const news = data.series.filter((series) => data.news.includes(series.verdict));
byId("tally").textContent = `${data.runs.length} runs. ${data.tally}`;
byId("changes").append(...(news.length ? news.map(change) : [element("li", "", "Nothing changed.")]));
for (const verdict of new Set(data.series.map((series) => series.verdict).filter(Boolean))) byId("verdict").append(new Option(verdict));
for (const id of ["filter", "verdict"]) byId(id).addEventListener("input", () => { limit = PAGE; showSeries(); });
byId("more").addEventListener("click", () => { limit += 4 * PAGE; showSeries(); });
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", showSeries);
showSeries();
