// Who uses the server: memory by model, and requests and tokens by named key.

import { byId, redrawn, setText } from "../lib/dom.js";
import { counted, joined, memory, number, title } from "../lib/format.js";
import { tableParts } from "../lib/table.js";

const COUNTS = { Requests: "requests", Limited: "refusals", "Tokens in": "prompt_tokens", "Tokens out": "generated_tokens" };

// What is not on this machine's CPU is not measured.
export const held = ({ own, mapped, estimated }) => (own ? memory(own + mapped) : estimated ? `about ${memory(estimated)}` : "");

export function memoryParts({ own, mapped, estimated }) {
  const parts = [own && `${memory(own)} private`, mapped && `${memory(mapped)} of mapped weights, counted once`];
  return joined(...parts, estimated && `${memory(estimated)} in the budget’s estimate`);
}

export function usage() {
  const keys = redrawn(byId("key-usage"), tableParts);
  return {
    update(overview) {
      const rows = overview?.keys.map((key) => [key.name, ...Object.values(COUNTS).map((name) => number(key[name] ?? 0))]);
      byId("keys").hidden = !rows?.length;
      keys.update([["Key", ...Object.keys(COUNTS)], ...(rows ?? [])]);
      const total = overview?.models.length > 1 && held(overview.memory);
      setText(byId("memory"), total ? `· ${total} in all` : "");
      setText(byId("unlisted"), overview?.unlisted.map(onTheMove).join("\n"));
    },
  };
}

function onTheMove(model) {
  const size = held(model.memory);
  const doing = model.leaving
    ? `Draining: old workers of ${title(model)} have ${counted(model.requests, "request")} to finish.`
    : `Reloading: new workers of ${title(model)} are loading its changed files.`;
  return size ? `${doing} They hold ${size}.` : doing;
}
