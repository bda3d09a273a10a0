// A table's parts, from rows of text. The first row holds the headings.

import { html } from "./dom.js";

const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));

export const tableParts = ([headings, ...rows]) => [
  html("thead", {}, row("th", headings)),
  html("tbody", {}, ...rows.map((cells) => row("td", cells))),
];
