// Shows the view that the address names.

import { current, link, remember } from "./address.js";
import { caseView } from "./case.js";
import { comparisonView } from "./comparison.js";
import { caseById, report } from "./data.js";
import { el, fill } from "./dom.js";
import { incidentView } from "./incidents.js";
import { overview } from "./overview.js";
import { sweepView } from "./sweep.js";
import { sweepAxes } from "./sweeps.js";
import { moment } from "./words.js";

function viewOf(state) {
  const incident = report.incidents.find(({ id }) => id === state.incident);
  const comparison = report.comparisons.find(({ id }) => id === state.comparison);
  if (incident) return incidentView(incident);
  if (comparison) return comparisonView(comparison);
  if (state.sweep && sweepAxes(state.sweep).length) return sweepView(state.sweep, state);
  if (caseById.has(state.case)) {
    const ended = "That incident is no longer open. This is the case that it was about.";
    return [state.incident && el("p.notice", {}, ended), caseView(caseById.get(state.case), state)];
  }
  const lost = ["incident", "comparison", "sweep", "case"].find((kind) => state[kind]);
  return [lost && el("p.notice", {}, `The ${lost} that this address names is not in this report.`), overview(state)];
}

/** The focus stays on its control. */
function render() {
  const [view, state] = [document.getElementById("view"), current()];
  const focused = document.activeElement.id;
  fill(view, viewOf(state));
  for (const id of state.open?.split(",") ?? []) document.getElementById(id)?.setAttribute("open", "");
  document.getElementById(focused)?.focus({ preventScroll: true });
  document.title = `${view.querySelector("h1").textContent} · nightbench`;
}

/** After a link, the view starts at its top. After Back, the browser puts it where it was, and we the focus. */
function arrive(event) {
  render();
  if (history.state?.seen) return document.links[history.state.link]?.focus({ preventScroll: true });
  remember({});
  const target = document.getElementById(current().at ?? "target");
  if (event) (target ?? document.querySelector("h1")).focus({ preventScroll: true });
  if (target) target.scrollIntoView();
  else scrollTo(0, 0);
}

function rememberLink({ target }) {
  const link = [...document.links].indexOf(target.closest("a"));
  history.replaceState({ ...history.state, link }, "");
}

function rememberFolds() {
  const open = [...document.querySelectorAll("details[open]")].map(({ id }) => id).join(",");
  if (open !== (current().open ?? "")) remember({ open });
}

const written = el("span.quiet", {}, `written ${moment(Date.parse(report.written) / 1000)}`);
fill(document.getElementById("bar"), link({}, "nightbench"), written);
addEventListener("popstate", arrive);
addEventListener("viewchange", render);
addEventListener("click", rememberLink, true);
addEventListener("toggle", rememberFolds, true);
arrive();
