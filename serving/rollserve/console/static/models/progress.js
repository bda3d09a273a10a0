// How far a load has come. Without a total, the bar only shows that it goes on.

import { html, setText } from "../lib/dom.js";
import { number } from "../lib/format.js";

function amount({ done, total, unit }) {
  const [size, name] = unit === "bytes" ? [1e6, "MB"] : [1, unit];
  if (total) return `, ${number(done / size)} of ${number(total / size)} ${name}`;
  return done && unit === "bytes" ? `, ${number(done / size)} MB so far` : "";
}

export function progressBar() {
  const [text, bar] = [html("span"), html("progress")];
  const element = html("label", { class: "loading" }, text, bar);
  return {
    element,
    update(progress) {
      element.hidden = !progress;
      if (!progress) return;
      setText(text, progress.phase + amount(progress));
      if (progress.total) Object.assign(bar, { max: progress.total, value: progress.done });
      else bar.removeAttribute("value");
    },
  };
}
