// What was asked and answered. It follows the newest text, unless the reader has scrolled up.

import { byId, html } from "../lib/dom.js";
import { tableParts } from "../lib/table.js";

const NEAR_END = 24; // pixels

export function transcript() {
  const log = byId("transcript");
  let [following, scrollDue] = [true, false];
  let lastTop = 0;

  log.addEventListener("scroll", () => {
    if (log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END) following = true;
    else if (log.scrollTop < lastTop) following = false;
    lastTop = log.scrollTop;
  });

  // Once a frame: measuring the page for every token would slow the stream, and its timing with it.
  function follow() {
    if (scrollDue) return;
    scrollDue = true;
    requestAnimationFrame(() => {
      scrollDue = false;
      if (following) log.scrollTop = log.scrollHeight;
    });
  }

  return {
    pane: (hint) => html("div", { class: "pane", "data-hint": hint }),
    show(pane) {
      if (log.firstChild === pane) return;
      log.replaceChildren(pane);
      following = true;
      follow();
    },
    // A completion goes on from its prompt; any other answer stands apart.
    begin(pane, prompt, model, goesOn, thumbnail) {
      const [reasoning, answer] = [new Text(), new Text()];
      const thought = html("p", { class: "reasoning muted", hidden: "" }, reasoning);
      const lead = goesOn && html("span", { class: "muted" }, prompt);
      const said = html("p", { class: "said" }, lead, html("span", { class: "answer" }, answer));
      const turn = html("div", { class: "turn writing" }, html("p", { class: "speaker muted" }, model), thought, said);
      pane.append(...(goesOn ? [] : [html("p", { class: "asked" }, thumbnail, prompt)]), turn);
      log.setAttribute("aria-busy", true); // A screen reader waits for the whole answer.
      following = true;
      follow();
      return {
        text: () => answer.data,
        add(piece) {
          answer.appendData(piece.text ?? "");
          reasoning.appendData(piece.reasoning ?? "");
          if (piece.table) turn.append(html("table", {}, ...tableParts(piece.table)));
          thought.hidden = !reasoning.length;
          follow();
        },
        end(error) {
          if (error) turn.append(html("p", { class: "notice bad", role: "alert" }, error));
          turn.classList.remove("writing");
          log.setAttribute("aria-busy", false);
          follow();
        },
      };
    },
  };
}
