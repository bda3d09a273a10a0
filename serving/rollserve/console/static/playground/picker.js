// Which model is tried. Once it has been used, only the user changes it: one that is unloaded stays, marked as gone.

import { html, keyed, setText } from "../lib/dom.js";
import { joined } from "../lib/format.js";

const WRITERS = ["chat", "vision", "completion"];

function option({ id }) {
  const element = html("option", { value: id });
  const kindOf = ({ kind, task }) => (kind === "other" ? (task ?? "handler") : kind);
  return { element, update: (model) => setText(element, joined(id, model.gone ? "unloaded" : kindOf(model), model.note)) };
}

// A bare name takes turns among its versions, so it comes after them.
const choicesIn = (list) =>
  list.flatMap((model) => (model.versions ? [...model.versions, { ...model, note: "any version" }] : [model]));

export function modelPicker(select) {
  const options = keyed(select, (model) => model.id, option);
  let models = [];
  let chosen, pinned;

  return {
    get chosen() {
      return chosen;
    },
    pin() {
      chosen = models.find((model) => model.id === select.value);
      pinned = Boolean(chosen);
    },
    update(list) {
      models = choicesIn(list);
      if (!pinned) chosen = models.find((model) => WRITERS.includes(model.kind)) ?? models[0];
      else chosen = models.find((model) => model.id === chosen.id) ?? { ...chosen, gone: true };
      if (chosen?.gone) models.push(chosen);
      options.update(models);
      if (chosen && select.value !== chosen.id) select.value = chosen.id;
    },
  };
}
