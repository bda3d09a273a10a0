// A confirmation dialog, for actions that cannot be undone. Escape and Cancel both say no.

import { byId, setText } from "./dom.js";

const dialog = byId("confirm");
byId("confirm-no").addEventListener("click", () => dialog.close());
byId("confirm-yes").addEventListener("click", () => dialog.close("yes"));

export function confirmed(question, effect, verb) {
  setText(byId("confirm-question"), question);
  setText(byId("confirm-effect"), effect);
  setText(byId("confirm-yes"), verb);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
