// One model. Its card folds to a line.

import { activity } from "./activity.js";
import { adapterList } from "./adapters.js";
import { unloadButton } from "./controls.js";
import { badge, html, keyed, redrawn, setText } from "../lib/dom.js";
import { findingList } from "./findings.js";
import { counted, joined, number, title } from "../lib/format.js";
import { progressBar } from "./progress.js";
import { settingsTable } from "./settings.js";
import { swarmCoverage } from "./swarm.js";
import { held, memoryParts } from "./usage.js";
import { workerGroup } from "./workers.js";

const TONES = {
  Healthy: "good",
  Asleep: "rest",
  Failed: "bad",
  ...Object.fromEntries(["Loading", "Waking", "Scaling up", "Scaling down"].map((state) => [state, "busy"])),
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

function fault({ time, cause }) {
  const when = new Date(time * 1000).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });
  return html("li", {}, html("time", { class: "muted" }, when), html("span", {}, cause));
}

function about({ kind, task, context, mode }) {
  const what = kind === "other" ? !task && "own handler" : kind && `${kind} model`;
  return joined(what, task, context && `context of ${number(context)} tokens`, mode && `${mode} mode`);
}

function sentence() {
  const element = html("p", { class: "muted" });
  return { element, update: (text) => setText(element, text) };
}

export function modelCard(first, { models }) {
  const [health, facts] = [badge(), html("span", { class: "muted facts" })];
  const [source, error] = [html("code", { class: "muted" }), html("p", { class: "notice bad" })];
  const [progress, charts, settings, unload] = [progressBar(), activity(), settingsTable(), unloadButton()];
  const workers = part("Workers", keyed(html("div"), (group) => group.name, workerGroup));
  const [profile, edit] = [html("p", { class: "muted about" }), html("p", { class: "notice warn" })];
  const faults = part("Worker failures", redrawn(html("ul", { class: "faults" }), (list) => list.map(fault)));
  const memory = part("Memory", sentence());
  const swarm = part("Swarm", swarmCoverage());
  const adapters = part("Adapters", adapterList());
  const findings = part("Findings", findingList());

  const details = html(
    "details",
    {},
    html("summary", {}, html("h3", {}, title(first)), health.element, facts),
    profile,
    error,
    edit,
    ...[progress, charts, swarm, workers, faults, memory, adapters, findings, settings].map((view) => view.element),
    html("div", { class: "part row" }, source, html("span", { class: "spacer" }), unload.element),
  );
  details.open = models.length <= MAX_UNFOLDED;
  let cause = null;

  return {
    element: html("article", { class: "card model", "aria-label": title(first) }, details),
    update(model, overview) {
      const warnings = model.findings.filter((finding) => finding.level !== "note").length;
      const pace = charts.update(model, overview.clock);
      const kind = model.kind === "other" ? (model.task ?? "handler") : model.kind;
      health.update([model.state, TONES[model.state] ?? "warn"]);
      // A folded card opens for a new cause, once.
      if ((model.error ?? model.refusedEdit ?? cause) !== cause) details.open = true;
      cause = model.error ?? model.refusedEdit;
      setText(profile, about(model));
      setText(edit, model.refusedEdit && `The last edit is not in force, and the old workers serve on:\n${model.refusedEdit}`);
      faults.update(model.faults);
      memory.update(memoryParts(model.memory));
      setText(facts, joined(!details.open && pace, warnings && counted(warnings, "warning"), kind, held(model.memory)));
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
