// The ways to try a model. Each says which controls it uses, what it sends, and how its reply is read.

import { send } from "../lib/api.js";
import { counted } from "../lib/format.js";
import { generate } from "./stream.js";

const numberIn = (input) => (input.value === "" ? undefined : input.valueAsNumber);
const linesOf = (text) => text.split("\n").filter((line) => line.trim());
const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
const cosine = (a, b) => dot(a, b) / (Math.sqrt(dot(a, a) * dot(b, b)) || 1);

const sampling = (fields) => ({
  max_tokens: numberIn(fields.maxTokens),
  temperature: numberIn(fields.temperature),
  seed: numberIn(fields.seed),
  stream: true,
  stream_options: { include_usage: true },
});

// For a reply that comes whole. `read` makes a piece of its text.
const whole = (read) =>
  async function* ({ path, body }, signal) {
    yield read(await (await send(path, { method: "POST", body, signal })).text(), body);
  };

function embeddings(reply, { input }) {
  const vectors = JSON.parse(reply).data.map((item) => item.embedding);
  const start = (vector) => `${vector.slice(0, 3).map((value) => value.toFixed(3)).join(", ")}, …`;
  const rows = vectors.map((vector, index) => [input[index], cosine(vectors[0], vector).toFixed(3), start(vector)]);
  return { text: counted(vectors[0].length, "dimension"), table: [["Text", "Cosine to the first", "Vector"], ...rows] };
}

function ranking(reply, { documents }) {
  const rows = JSON.parse(reply).results.map((one) => [documents[one.index], one.relevance_score.toPrecision(3)]);
  return { table: [["Document", "Score"], ...rows] };
}

export const MODES = {
  chat: {
    label: "Prompt",
    uses: ["prompt", "sampling", "system"],
    hint: "The answer streams here, token by token.",
    reply: generate,
    request({ id }, fields, history, image) {
      const text = fields.prompt.value;
      const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
      const content = image ? [{ type: "image_url", image_url: { url: image } }, { type: "text", text }] : text;
      const messages = [...system, ...history, { role: "user", content }];
      return { path: "v1/chat/completions", body: { model: id, messages, ...sampling(fields) } };
    },
  },
  completion: {
    label: "Prompt",
    uses: ["prompt", "sampling"],
    hint: "The model goes on from your prompt.",
    reply: generate,
    request: ({ id }, fields) => ({ path: "v1/completions", body: { model: id, prompt: fields.prompt.value, ...sampling(fields) } }),
  },
  embedding: {
    label: "Texts, one to a line",
    uses: ["prompt", "whole"],
    lines: true,
    hint: "Each text’s vector is compared with the first one’s.",
    reply: whole(embeddings),
    request: ({ id }, fields) => ({ path: "v1/embeddings", body: { model: id, input: linesOf(fields.prompt.value) } }),
  },
  rerank: {
    label: "Query",
    uses: ["prompt", "documents", "whole"],
    hint: "The documents are listed here, the most relevant first.",
    reply: whole(ranking),
    request: ({ id }, fields) => ({
      path: "v1/rerank",
      body: { model: id, query: fields.prompt.value, documents: linesOf(fields.documents.value) },
    }),
  },
  speech: {
    uses: ["sound", "whole"],
    hint: "The words of the recording appear here.",
    reply: whole((reply) => ({ text: JSON.parse(reply).text || "(no speech)" })),
    request({ id }, fields) {
      const body = new FormData();
      body.set("model", id);
      body.set("file", fields.sound.files[0] ?? new File([], "speech.wav"));
      return { path: "v1/audio/transcriptions", body };
    },
  },
  json: {
    label: "Body",
    uses: ["prompt", "whole"],
    lines: true,
    placeholder: '{"inputs": "Some text"}',
    hint: "The body is sent as you type it, and the reply is shown as it comes.",
    reply: generate,
    request: (model, fields) => ({
      path: ["predictions", model.model_name, model.version].filter(Boolean).map(encodeURIComponent).join("/"),
      body: fields.prompt.value,
    }),
  },
};

const BY_KIND = { chat: ["chat", "completion"], vision: ["chat", "completion"], other: ["json"] };

// A user's handler may take anything. What a model is, is unknown until its files are there.
export function modesOf({ kind, task }) {
  if (!kind) return ["chat", "completion"];
  if (kind === "other" && !task) return ["json", "chat", "completion"];
  return BY_KIND[kind] ?? [kind];
}
