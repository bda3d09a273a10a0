// Scaling and unloading, through the management API.

import { explain, modelPath, send } from "../lib/api.js";
import { confirmed } from "../lib/confirm.js";
import { byId, html, isEnabled, setEnabled, setText } from "../lib/dom.js";
import { counted, title } from "../lib/format.js";

// Without a version, the API takes a name for all its versions.
function alsoAffected(model, { models }) {
  const others = model.version ? [] : models.filter((other) => other.modelName === model.modelName && other.version);
  return others.length ? ` This applies to ${others.map(title).join(", ")} too.` : "";
}

function report(outcome, text, failed = false) {
  setText(outcome, text);
  outcome.className = failed ? "outcome failed" : "outcome muted";
}

export function scaleForm(device) {
  const [least, most] = [0, 1].map((min) => html("input", { type: "number", min, max: 1024, required: "" }));
  const [button, outcome] = [html("button", {}, "Scale"), html("p", { role: "status" })];
  const fields = [html("label", {}, "Min ", least), html("label", {}, "Max ", most)];
  const element = html(
    "form",
    { class: "scale", "aria-label": `Workers on ${device}` },
    html("div", { class: "row" }, html("code", {}, device), ...fields, button),
    outcome,
  );
  let latest;
  let [edited, pending] = [false, false];

  async function agreed({ group, model, overview }, bound) {
    const surplus = group.workers.filter((worker) => ["READY", "LOADING"].includes(worker.status)).length - bound;
    const stops = surplus > 0 ? `${counted(surplus, "worker")} will finish what is running, and stop.` : "";
    const effect = stops + alsoAffected(model, overview);
    return !effect || confirmed(`Scale ${title(model)}?`, effect, "Scale");
  }

  element.addEventListener("input", () => (edited = true));
  element.addEventListener("submit", async (event) => {
    event.preventDefault();
    const body = { min_worker: least.valueAsNumber, max_worker: most.valueAsNumber };
    if (latest.model.workerGroups.length > 1) body.device = latest.group.parameter;
    if (!isEnabled(button) || !(await agreed(latest, body.max_worker))) return;
    [edited, pending] = [false, true];
    setEnabled(button, false);
    report(outcome, "Scaling…");
    try {
      await send(modelPath(latest.model), { method: "PUT", body });
      report(outcome, "");
    } catch (error) {
      edited = true;
      report(outcome, `Not scaled: ${explain(error)}`, true);
    }
    pending = false;
    setEnabled(button, true);
  });

  return {
    element,
    update(group, model, overview) {
      latest = { group, model, overview };
      setEnabled(button, !pending && model.status !== "PENDING");
      if (edited || pending) return;
      for (const [input, bound] of [[least, group.minWorkers], [most, group.maxWorkers]]) {
        if (input.valueAsNumber !== bound) input.value = bound;
      }
    },
  };
}

export function unloadButton() {
  const [button, outcome] = [html("button", { type: "button", class: "danger" }, "Unload"), html("p", { role: "status" })];
  let latest;

  button.addEventListener("click", async () => {
    const { model, overview } = latest;
    const effect = "Its running requests finish, and then its workers stop. Its files stay where they are.";
    if (!(await confirmed(`Unload ${title(model)}?`, effect + alsoAffected(model, overview), "Unload"))) return;
    byId("models-title").focus(); // The button is about to go.
    try {
      await send(modelPath(model), { method: "DELETE" });
    } catch (error) {
      report(outcome, `Not unloaded: ${explain(error)}`, true);
    }
  });

  return {
    element: html("div", { class: "row" }, outcome, button),
    update: (model, overview) => (latest = { model, overview }),
  };
}
