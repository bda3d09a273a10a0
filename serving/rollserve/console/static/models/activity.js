// A model at work: its charts, from the growth of the server's counters between polls, and its totals.

import { chart } from "../lib/chart.js";
import { html, keyed, setText } from "../lib/dom.js";
import { duration, number } from "../lib/format.js";

function totalsOf({ totals: t }) {
  const mean = (name) => t[`${name}_count`] && duration(t[`${name}_sum`] / t[`${name}_count`]);
  const some = (count) => count && number(count);
  return [
    ["answered", number(t.request_seconds_count ?? 0)],
    ["tokens made", some(t.generated_tokens_total)],
    ["mean first token", mean("time_to_first_token_seconds")],
    ["mean wait", mean("queue_wait_seconds")],
    ["prefix tokens reused", some(t.prefix_hit_tokens_total)],
    ["guesses right", t.draft_tokens_total && `${number(t.accepted_draft_tokens_total)} of ${number(t.draft_tokens_total)}`],
    ["preemptions", some(t.preemptions_total)],
    ["worker restarts", some(t.worker_restarts_total)],
    ["resumed", some(t.resumptions_total)],
  ].filter(([, value]) => value);
}

function total([name]) {
  const value = html("dd");
  return { element: html("div", {}, html("dt", {}, name), value), update: ([, text]) => setText(value, text) };
}

export function activity() {
  const [tokens, requests] = [chart("Tokens/s", "pace"), chart("Requests/s", "pace")];
  const [batch, queue, cache] = [chart("Batch size", "batch"), chart("Queue", "queue"), chart("Cache, tokens", "cache")];
  const totals = keyed(html("dl", { class: "totals" }), ([name]) => name, total);
  const charts = html("div", { class: "charts" }, ...[tokens, requests, batch, queue, cache].map((view) => view.element));
  const element = html("div", {}, charts, totals.element);
  let before;

  return {
    element,
    // Returns the current throughput as text.
    update(model, clock) {
      const earlier = before?.clock < clock ? before : { totals: model.totals, clock: -Infinity };
      before = { totals: model.totals, clock };
      // A restart sets the counters back.
      const growth = (name) => Math.max(0, (model.totals[name] ?? 0) - (earlier.totals[name] ?? 0));
      const workers = model.workerGroups.flatMap((group) => group.workers);
      const sum = (field) => workers.reduce((sum, worker) => sum + (worker[field] ?? 0), 0);
      const rolling = model.mode === "rolling";
      const pace = growth(rolling ? "generated_tokens_total" : "request_seconds_count") / (clock - earlier.clock);
      const steps = growth("batch_size_count");
      const byTokens = ["embedding", "rerank"].includes(model.kind) && model.batchSize === 1; // It batches with no setting.
      const busy = workers.filter((worker) => worker.jobs).length;

      element.hidden = ["PENDING", "FAILED"].includes(model.status) && !model.requestInQueue;
      tokens.element.hidden = cache.element.hidden = !rolling;
      requests.element.hidden = rolling;
      (rolling ? tokens : requests).update(clock, pace);
      batch.update(clock, steps ? growth("batch_size_sum") / steps : model.running / (busy || 1), byTokens ? null : model.batchSize);
      queue.update(clock, model.requestInQueue, model.queueSize);
      cache.update(clock, sum("cacheTokensUsed"), sum("cacheTokens"));
      totals.update(totalsOf(model));
      return element.hidden ? null : `${number(pace)} ${rolling ? "tokens" : "requests"}/s`;
    },
  };
}
