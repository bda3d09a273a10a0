// Asks for the key. One is enough, since the management key opens inference too.

import { hasKey, setKey } from "../lib/api.js";
import { byId, setText } from "../lib/dom.js";

function wanted(apis, models, playground) {
  const [forModels, forPlayground] = [models && apis.management.key, playground && apis.inference.key];
  if (forModels === forPlayground) return `The console needs the server’s ${forModels}.`;
  const needs = [
    forModels && `The models and their controls need the server’s ${forModels}.`,
    forPlayground && `The playground needs ${forModels ? "that, or its" : "the server’s"} ${forPlayground}.`,
  ];
  return needs.filter(Boolean).join(" ");
}

export function keyForm(changed) {
  const [form, forget] = [byId("unlock"), byId("forget-key")];

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    setKey(form.elements.key.value.trim());
    form.reset();
    changed();
  });
  forget.addEventListener("click", () => {
    setKey(null);
    location.reload(); // The transcript and the charts go with it.
  });

  return {
    update(apis, models, playground) {
      const locked = Boolean(models || playground);
      if (!locked && form.contains(document.activeElement)) byId(apis.management ? "models-title" : "prompt").focus();
      form.hidden = !locked;
      forget.hidden = !hasKey();
      if (!locked) return;
      const opensSome = (apis.inference?.key && !playground) || (apis.management?.key && !models);
      const verdict = !hasKey() ? "" : opensSome ? "That key opens only the playground. " : "That key was refused. ";
      setText(byId("key-wanted"), verdict + wanted(apis, models, playground));
    },
  };
}
