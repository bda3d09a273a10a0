// Time to first token and tokens per second, as the browser sees them.

import { byId, setText } from "../lib/dom.js";
import { duration, number } from "../lib/format.js";

const FIELDS = ["first-token", "token-rate", "token-count", "ending", "reply-time"];
const ENDINGS = { stop: "the model", length: "the limit" };

const show = (id, text) => setText(byId(id), text);

export const clearTiming = () => FIELDS.forEach((id) => show(id, "–"));

// A reply that comes `whole` has only its time.
export function startTiming(whole) {
  const now = () => performance.now() / 1000;
  const sent = now();
  let first, last;
  let count = 0;
  clearTiming();

  return {
    note({ isToken, tokens, finish }) {
      if (whole) return show("reply-time", duration(now() - sent));
      if (isToken) [last, count] = [now(), count + 1];
      count = tokens ?? count; // At the end comes the server's own count.
      first ??= last;
      if (finish) show("ending", ENDINGS[finish] ?? finish);
      if (!first) return;
      show("first-token", duration(first - sent));
      show("token-count", number(count));
      if (last > first) show("token-rate", number((count - 1) / (last - first)));
    },
    endedBy: (cause) => show("ending", cause),
  };
}
