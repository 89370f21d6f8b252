// The address holds the whole view, by names that do not change from one report to the next.

import { el, table } from "./dom.js";

const PAGE_ROWS = 50;

export function current() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

function addressOf(state) {
  return `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value === 0 || value))}`;
}

export function link(state, ...children) {
  return el("a", { href: addressOf(state) }, children);
}

/** For what the view has already shown by itself. Back skips it, unless it is a step. */
export function remember(changes, isStep = false) {
  const address = addressOf({ ...current(), ...changes });
  if (isStep) history.pushState({ seen: true }, "", address);
  else history.replaceState({ ...history.state, seen: true }, "", address);
}

/** Changes the view, as a step that Back undoes. */
export function go(changes) {
  if (addressOf({ ...current(), ...changes }) === addressOf(current())) return;
  remember(changes, true);
  dispatchEvent(new Event("viewchange"));
}

/** One of several choices, as buttons. Each option is a label and what it changes in the address. */
export function choices(name, options, chosen) {
  const buttons = options.map(([label, changes], index) => {
    const onclick = () => index === chosen || go(changes);
    return el("button", { id: `${name}-${index}`, "aria-pressed": `${index === chosen}`, onclick }, label);
  });
  return el("div.choices", { role: "group", "aria-label": name }, buttons);
}

export function metricChoices(metrics, chosen) {
  const options = metrics.map((name) => [name, { metric: name }]);
  return metrics.length > 1 && choices("metric", options, metrics.indexOf(chosen));
}

/** A table that grows on request. Rows are only added, so what is open stays open. */
export function growingTable(id, titles, items, rowOf, step = PAGE_ROWS) {
  const whole = table(id, titles, []);
  const body = whole.querySelector("tbody");
  const more = el("button.more", { id: `${id}-more`, onclick: grow });

  function showUpTo(count) {
    const shown = body.rows.length;
    body.append(...items.slice(shown, count).map((item, index) => rowOf(item, shown + index)));
    more.hidden = count >= items.length;
    more.textContent = `Show more (${items.length - body.rows.length} left)`;
  }

  function grow() {
    const shown = body.rows.length;
    showUpTo(shown + PAGE_ROWS);
    remember({ [id]: body.rows.length });
    body.rows[shown].querySelector("a, summary")?.focus();
  }

  showUpTo(Math.max(step, Number(current()[id]) || 0));
  return [whole, more];
}
