// One model. Its card folds to a line.

import { activity } from "./activity.js";
import { adapterList } from "./adapters.js";
import { unloadButton } from "./controls.js";
import { badge, html, keyed, setText } from "../lib/dom.js";
import { findingList } from "./findings.js";
import { counted, joined, title } from "../lib/format.js";
import { progressBar } from "./progress.js";
import { settingsTable } from "./settings.js";
import { swarmCoverage } from "./swarm.js";
import { workerGroup } from "./workers.js";

const HEALTH = {
  Healthy: ["Healthy", "good"],
  Unhealthy: ["Unhealthy", "warn"],
  PENDING: ["Loading", "busy"],
  FAILED: ["Failed", "bad"],
};
const MAX_UNFOLDED = 4; // models; with more, each starts as a line

function part(heading, view) {
  const element = html("div", { class: "part" }, html("h4", {}, heading), view.element);
  return {
    element,
    update(data, context) {
      element.hidden = !data || data.length === 0;
      if (!element.hidden) view.update(data, context);
    },
  };
}

export function modelCard(first, { models }) {
  const [health, facts] = [badge(), html("span", { class: "muted facts" })];
  const [source, error] = [html("code", { class: "muted" }), html("p", { class: "notice bad" })];
  const [progress, charts, settings, unload] = [progressBar(), activity(), settingsTable(), unloadButton()];
  const workers = part("Workers", keyed(html("div"), (group) => group.name, workerGroup));
  const swarm = part("Swarm", swarmCoverage());
  const adapters = part("Adapters", adapterList());
  const findings = part("Findings", findingList());

  const details = html(
    "details",
    {},
    html("summary", {}, html("h3", {}, title(first)), health.element, facts),
    error,
    ...[progress, charts, swarm, workers, adapters, findings, settings].map((view) => view.element),
    html("div", { class: "part row" }, source, html("span", { class: "spacer" }), unload.element),
  );
  details.open = models.length <= MAX_UNFOLDED;

  return {
    element: html("article", { class: "card model", "aria-label": title(first) }, details),
    update(model, overview) {
      const warnings = model.findings.filter((finding) => finding.level !== "note").length;
      const pace = charts.update(model, overview.clock);
      health.update(HEALTH[model.status]);
      setText(facts, joined(!details.open && pace, warnings && counted(warnings, "warning"), model.mode && `${model.mode} mode`));
      setText(source, model.modelUrl);
      setText(error, model.error);
      progress.update(model.status === "PENDING" && (model.loading ?? { phase: "preparing" }));
      swarm.update(model.swarm);
      workers.update(model.status !== "FAILED" && model.workerGroups, { model, overview });
      adapters.update(model.adapters);
      findings.update(model.findings);
      settings.update(model.settings, overview.defaults);
      unload.update(model, overview);
    },
  };
}
