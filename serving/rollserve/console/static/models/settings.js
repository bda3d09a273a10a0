// A model's settings: those that were given, each with its place, and then the defaults.

import { html, redrawn, setText } from "../lib/dom.js";

const code = (text, tone = "") => html("code", { class: tone }, text);

function draw([given, defaults]) {
  const rest = Object.entries(defaults).filter(([key]) => !given.some((row) => row.key === key));
  const rows = given.map(({ key, value, origin }) => html("li", {}, code(`${key}=${value ?? ""}`), code(origin, "muted")));
  const others = rest.map(([key, value]) => html("li", {}, code(`${key}=`, "muted"), code(value)));
  return [
    html("ul", { class: "pairs" }, ...rows),
    html("details", {}, html("summary", {}, "Defaults"), html("ul", { class: "defaults" }, ...others)),
  ];
}

export function settingsTable() {
  const [count, body] = [html("span", { class: "muted" }), redrawn(html("div"), draw)];
  const element = html("details", { class: "part settings" }, html("summary", {}, "Settings ", count), body.element);
  return {
    element,
    update(given, defaults) {
      element.hidden = !given;
      if (!given) return;
      setText(count, `${given.length} given`);
      body.update([given, defaults]);
    },
  };
}
