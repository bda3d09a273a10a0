// The workers on one device.

import { scaleForm } from "./controls.js";
import { badge, html, keyed, setText } from "../lib/dom.js";
import { age, counted, joined, number } from "../lib/format.js";
import { progressBar } from "./progress.js";

const STATES = {
  READY: ["Ready", "good"],
  LOADING: ["Loading", "busy"],
  UNLOADING: ["Draining", "warn"],
  STOPPING: ["Stopping", "warn"],
};

const place = ({ pid, node }) => [pid && `pid ${pid}`, node && `on ${node}`].filter(Boolean).join(" ");

function workerRow({ id }) {
  const [state, progress] = [badge(), progressBar()];
  const [load, backend, process, uptime] = [html("span"), html("span"), html("span"), html("span")];
  return {
    element: html(
      "li",
      {},
      html("div", { class: "row" }, html("strong", {}, `Worker ${id}`), state.element, load),
      html("p", { class: "muted" }, backend, process, uptime),
      progress.element,
    ),
    update(worker, model) {
      const cache = worker.cacheTokens && `${number(worker.cacheTokensUsed)} of ${number(worker.cacheTokens)} cache tokens`;
      const threads = worker.threads && counted(worker.threads, "thread");
      state.update(STATES[worker.status]);
      setText(load, worker.cacheTokens ? joined(counted(worker.jobs, "job"), cache) : "");
      setText(backend, worker.backend && `${worker.backend} · `);
      setText(process, joined(threads, (worker.ranks ?? [worker]).map(place).join(", ")));
      setText(uptime, ` · ${`up ${age(worker.startTime)}`.replaceAll(" ", "\u00a0")}`);
      progress.update(model.status !== "PENDING" && worker.loading); // The first load has the model's own bar.
    },
  };
}

export function workerGroup({ name }) {
  const rows = keyed(html("ul", { class: "workers" }), (worker) => worker.id, workerRow);
  const none = html("p", { class: "muted" });
  const bounds = html("p", { class: "muted bounds" });
  const form = scaleForm(name);
  return {
    element: html("div", { class: "group" }, html("div", {}, rows.element, none, bounds), form.element),
    update(group, { model, overview }) {
      const resting = model.state === "Asleep" ? ` The next request ${model.faults.length ? "tries to start" : "starts"} one.` : "";
      rows.update(group.workers, model);
      setText(none, group.workers.length ? "" : `No worker on ${name}.${resting}`);
      const origin = group.scaled ? ", as set through the API, which beats the settings" : "";
      const least = group.minWorkers === group.maxWorkers ? "exactly" : `${group.minWorkers} to`;
      setText(bounds, `In force: ${least} ${counted(group.maxWorkers, "worker")}${origin}.`);
      form.update(group, model, overview);
    },
  };
}
