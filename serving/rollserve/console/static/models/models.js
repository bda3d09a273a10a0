// The list of models.

import { modelCard } from "./card.js";
import { byId, keyed } from "../lib/dom.js";
import { findingList } from "./findings.js";
import { usage } from "./usage.js";

export function modelList() {
  const cards = keyed(byId("cards"), (model) => JSON.stringify([model.modelName, model.version]), modelCard);
  const [findings, users] = [findingList(), usage()];
  byId("server-findings").append(findings.element);

  return {
    update(overview) {
      byId("models").hidden = !overview;
      byId("no-models").hidden = overview?.models.length !== 0;
      byId("server-findings").hidden = !overview?.findings.length;
      findings.update(overview?.findings ?? []);
      users.update(overview);
      cards.update(overview?.models ?? [], overview);
    },
  };
}
