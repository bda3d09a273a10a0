// A model's LoRA adapters.

import { html, redrawn } from "../lib/dom.js";

const row = ({ name, src }) => html("li", {}, html("span", {}, name), html("code", { class: "muted" }, src));

export const adapterList = () => redrawn(html("ul", { class: "pairs" }), (adapters) => adapters.map(row));
