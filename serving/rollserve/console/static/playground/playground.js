// The form that sends a chat or a completion, and stops it.

import { explain } from "../lib/api.js";
import { curlCommand } from "./curl.js";
import { byId, html, keyed, setEnabled, setText } from "../lib/dom.js";
import { generate } from "./stream.js";
import { clearTiming, startTiming } from "./timing.js";
import { transcript } from "./transcript.js";

const option = (name) => ({ element: html("option", { value: name }, name), update() {} });
const numberIn = (input) => (input.value === "" ? undefined : input.valueAsNumber);

export function playground() {
  const form = byId("request");
  const fields = form.elements;
  const [log, options] = [transcript(), keyed(fields.model, (name) => name, option)];
  const isChat = () => fields.kind.value === "chat";
  let history = [];
  let running, sent, chosen, needsKey;

  function draft() {
    const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
    const prompt = fields.prompt.value;
    return {
      path: isChat() ? "v1/chat/completions" : "v1/completions",
      body: {
        model: fields.model.value,
        ...(isChat() ? { messages: [...system, ...history, { role: "user", content: prompt }] } : { prompt }),
        max_tokens: numberIn(fields.maxTokens),
        temperature: numberIn(fields.temperature),
        seed: numberIn(fields.seed),
        stream: true,
        stream_options: { include_usage: true },
      },
    };
  }

  function refresh() {
    const last = !fields.prompt.value && sent;
    setText(byId("curl"), curlCommand(last || draft(), needsKey));
    setText(byId("curl-of"), last ? "the last request" : "the next request");
    setEnabled(byId("send"), !running);
    setEnabled(byId("stop"), Boolean(running));
    byId("system").hidden = !isChat();
  }

  function clear() {
    running?.abort();
    running = sent = null;
    history = [];
    log.clear();
    clearTiming();
    refresh();
  }

  async function run() {
    const [prompt, chat, mine] = [fields.prompt.value, isChat(), new AbortController()];
    [running, sent, chosen] = [mine, draft(), fields.model.value];
    if (chat) fields.prompt.value = "";
    else log.clear();
    const [turn, timing] = [log.begin(prompt, sent.body.model, chat), startTiming()];
    refresh();
    let failure;
    try {
      for await (const piece of generate(sent, mine.signal)) {
        if (mine.signal.aborted) throw mine.signal.reason;
        turn.add(piece);
        timing.note(piece);
      }
    } catch (error) {
      failure = !mine.signal.aborted && explain(error);
      if (running === mine) timing.endedBy(failure ? "an error" : "you");
    }
    turn.end(failure);
    if (running !== mine) return; // It was cleared away.
    running = null;
    if (chat && turn.text()) history.push({ role: "user", content: prompt }, { role: "assistant", content: turn.text() });
    else if (chat) fields.prompt.value ||= prompt; // Nothing came of it, so it can be sent again.
    refresh();
  }

  async function copy() {
    try {
      await navigator.clipboard.writeText(byId("curl").textContent);
      setText(byId("copied"), "Copied.");
    } catch {
      getSelection().selectAllChildren(byId("curl")); // Plain http has no clipboard, except on localhost.
      setText(byId("copied"), "Selected: press Ctrl+C or ⌘C.");
    }
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) run();
  });
  form.addEventListener("input", ({ target }) => {
    if (target === fields.model) chosen = target.value;
    if (target.name === "kind") clear();
    setText(byId("copied"), "");
    refresh();
  });
  form.addEventListener("keydown", (event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") running?.abort();
    if (event.key === "Enter" && event.target === fields.prompt && !event.shiftKey) {
      event.preventDefault();
      form.requestSubmit();
    }
  });
  byId("stop").addEventListener("click", () => running?.abort()); // The server cancels when the connection closes.
  byId("clear").addEventListener("click", clear);
  byId("copy").addEventListener("click", copy);

  return {
    update(list, overview, hasApiKey) {
      byId("playground").hidden = !list;
      const names = list?.data.map(({ id }) => id) ?? [];
      options.update(names);
      chosen ??= overview?.models.find((model) => model.mode === "rolling" && names.includes(model.modelName))?.modelName;
      if (names.includes(chosen) && fields.model.value !== chosen && document.activeElement !== fields.model) {
        fields.model.value = chosen;
      }
      needsKey = hasApiKey;
      refresh();
    },
  };
}
