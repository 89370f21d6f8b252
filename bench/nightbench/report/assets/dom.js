// Builds elements. Text only ever becomes a text node, so nothing in the data can be markup.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value === true) node.setAttribute(name, "");
    else if (value === 0 || value) node.setAttribute(name, value);
  }
  return fill(node, children);
}

/** Replaces a node's children. Lists are flattened, and whatever is false or empty is left out. */
export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return node;
}

/** `tag` may end in classes, as in "p.quiet". */
export function el(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = filled(document.createElement(name), attributes, children);
  node.classList.add(...classes);
  return node;
}

export function svg(name, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
}

export function joined(parts, separator = " · ") {
  return parts.filter(Boolean).flatMap((part, index) => (index ? [separator, part] : [part]));
}

export function facts(pairs) {
  const rows = pairs.filter(([, value]) => value).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]);
  return el("dl.facts", {}, rows);
}

export function cells(...contents) {
  return el(
    "tr",
    {},
    contents.map((content) => el("td", {}, content)),
  );
}

export function table(id, titles, rows) {
  const head = el(
    "tr",
    {},
    titles.map((title) => el("th", { scope: "col" }, title)),
  );
  return el("div.scroller", {}, el("table", { id }, el("thead", {}, head), el("tbody", {}, rows)));
}

export function section(title, ...children) {
  return el("section", {}, el("h2", {}, title), children);
}

export function heading(...text) {
  return el("h1", { tabindex: -1 }, text);
}

export function folded(id, summary, ...children) {
  return el("details", { id }, el("summary", {}, summary), children);
}

export function groupedBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

export function distinct(items) {
  return [...new Set(items)];
}
