// Shows the view that the address names.

import { current, link, remember } from "./address.js";
import { caseView } from "./case.js";
import { comparisonView } from "./comparisons.js";
import { caseById, report } from "./data.js";
import { el, fill } from "./dom.js";
import { incidentView } from "./incidents.js";
import { overview } from "./overview.js";
import { sweepAxes, sweepView } from "./sweeps.js";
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

/** What was open stays open, and the focus stays on its control. */
function render() {
  const view = document.getElementById("view");
  const open = [...view.querySelectorAll("details[open]")].map((details) => details.id);
  const focused = document.activeElement.id;
  fill(view, viewOf(current()));
  for (const id of open) document.getElementById(id)?.setAttribute("open", "");
  document.getElementById(focused)?.focus({ preventScroll: true });
  document.title = `${view.querySelector("h1").textContent} · nightbench`;
}

/** After a link, the view starts at its top. After Back, the browser puts it where it was. */
function arrive(event) {
  render();
  if (history.state?.seen) return;
  remember({});
  const target = document.getElementById("target");
  if (event) (target ?? document.querySelector("h1")).focus({ preventScroll: true });
  if (target) target.scrollIntoView();
  else scrollTo(0, 0);
}

const written = el("span.quiet", {}, `written ${moment(Date.parse(report.written) / 1000)}`);
fill(document.getElementById("bar"), link({}, "nightbench"), written);
addEventListener("popstate", arrive);
addEventListener("viewchange", render);
arrive();
