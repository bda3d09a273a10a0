// The form that sends a request, and stops it. Each mode keeps its own transcript and draft until it is cleared.

import { explain } from "../lib/api.js";
import { curlCommand } from "./curl.js";
import { byId, setEnabled, setText } from "../lib/dom.js";
import { MODES, modesOf } from "./modes.js";
import { modelPicker } from "./picker.js";
import { Picture } from "./picture.js";
import { clearTiming, startTiming } from "./timing.js";
import { transcript } from "./transcript.js";

const KEYS = { line: "Enter sends, Shift+Enter breaks a line, Esc stops", lines: "Ctrl+Enter sends" };

export function playground() {
  const form = byId("request");
  const fields = form.elements;
  const [log, picker] = [transcript(), modelPicker(fields.model)];
  const sessions = Object.fromEntries(
    Object.entries(MODES).map(([name, { hint }]) => [name, { pane: log.pane(hint), history: [], draft: "" }]),
  );
  let mode = "chat";
  let wanted, running, needsKey;

  const canSend = () => !running && picker.chosen && !picker.chosen.gone;
  const takesImage = () => mode === "chat" && picker.chosen?.kind === "vision";
  const picture = () => (takesImage() && fields.image.files[0] ? new Picture(fields.image.files[0]) : null);
  const draft = (image = picture()) => MODES[mode].request(picker.chosen ?? { id: "" }, fields, sessions[mode].history, image);

  function showMode() {
    const offered = modesOf(picker.chosen ?? {});
    const next = offered.includes(wanted) ? wanted : offered[0];
    if (next !== mode) {
      sessions[mode].draft = fields.prompt.value;
      fields.prompt.value = sessions[next].draft;
      if (!running) clearTiming();
    }
    fields.kind.value = mode = next;
    const { uses, label, lines, placeholder } = MODES[mode];
    for (const radio of fields.kind) radio.parentElement.hidden = !offered.includes(radio.value);
    for (const part of form.querySelectorAll("[data-part]")) {
      part.hidden = !(part.dataset.part === "image" ? takesImage() : uses.includes(part.dataset.part));
      // A hidden control must not stop the form for being empty.
      for (const control of part.querySelectorAll("input, textarea")) control.disabled = part.hidden;
    }
    setText(byId("prompt-label"), label);
    fields.prompt.placeholder = placeholder ?? (lines ? KEYS.lines : KEYS.line);
    log.show(sessions[mode].pane);
  }

  function warning() {
    const [{ chosen }, { history, sent }] = [picker, sessions.chat];
    if (chosen?.gone) return `${chosen.id} is no longer loaded. Nothing is sent until it is back, or you choose another model.`;
    if (!history.length) return "";
    if (mode !== "chat") return `Your chat with ${sent.body.model} is kept.`;
    if (chosen.id === sent.body.model) return "";
    return `This chat was with ${sent.body.model}. Send gives all of it to ${chosen.id}; Clear starts a new one.`;
  }

  function refresh() {
    showMode();
    const last = !(mode === "speech" ? fields.sound.value : fields.prompt.value) && sessions[mode].sent;
    setText(byId("curl"), curlCommand(last || draft(), needsKey));
    setText(byId("curl-of"), last ? "the last request" : "the next request");
    setText(byId("conversation"), warning());
    setEnabled(byId("send"), Boolean(canSend()));
    setEnabled(byId("stop"), Boolean(running));
  }

  function clear() {
    const session = sessions[mode];
    if (running?.session === session) {
      running.abort();
      running = null;
    }
    Object.assign(session, { history: [], sent: null });
    session.pane.replaceChildren();
    clearTiming();
    refresh();
  }

  async function run() {
    const [session, { reply, uses }, chat, image] = [sessions[mode], MODES[mode], mode === "chat", picture()];
    const asked = mode === "speech" ? fields.sound.files[0].name : fields.prompt.value;
    const [request, mine] = [draft(image), Object.assign(new AbortController(), { session })];
    [running, session.sent] = [mine, request];
    if (chat) fields.prompt.value = "";
    const turn = log.begin(session.pane, asked, picker.chosen.id, mode === "completion", image?.thumbnail());
    const timing = startTiming(uses.includes("whole"));
    refresh();
    let failure;
    try {
      await image?.read();
      for await (const piece of reply(request, mine.signal)) {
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
    if (chat && turn.text()) {
      session.history.push(request.body.messages.at(-1), { role: "assistant", content: turn.text() });
      if (fields.image.files[0] === image?.file) fields.image.value = "";
    } else if (chat && mode === "chat") {
      fields.prompt.value ||= asked; // Nothing came of it, so it can be sent again.
    }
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
    if (canSend()) run();
  });
  form.addEventListener("input", ({ target }) => {
    picker.pin();
    if (target.name === "kind") wanted = target.value;
    setText(byId("copied"), "");
    refresh();
  });
  form.addEventListener("keydown", (event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") running?.abort();
    const plain = event.target === fields.prompt && !event.shiftKey && !MODES[mode].lines;
    if (event.key === "Enter" && (plain || event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      form.requestSubmit();
    }
  });
  byId("stop").addEventListener("click", () => running?.abort()); // The server cancels when the connection closes.
  byId("clear").addEventListener("click", clear);
  byId("copy").addEventListener("click", copy);
  addEventListener("beforeunload", (event) => {
    if (sessions.chat.history.length) event.preventDefault(); // The browser asks before the chat is lost.
  });

  return {
    update(list, hasApiKey) {
      byId("playground").hidden = !list;
      picker.update(list?.data ?? []);
      needsKey = hasApiKey;
      refresh();
    },
  };
}
