// What is wrong with a configuration, or worth knowing about it.

import { html, redrawn } from "../lib/dom.js";

const TONES = { error: "bad", warning: "warn", note: "busy" };

function finding({ level, origin, problem, fix }) {
  const text = html("p", {}, problem, fix && `; ${fix}`, " ", html("code", { class: "muted" }, origin));
  return html("li", {}, html("span", { class: `badge ${TONES[level]}` }, level), text);
}

export const findingList = () => redrawn(html("ul", { class: "findings" }), (findings) => findings.map(finding));
