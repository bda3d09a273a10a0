// The last minute of one figure, from zero to its peak.

import { html, setText, svg } from "./dom.js";
import { number } from "./format.js";

const SPAN = 60; // seconds
const MAX_GAP = 6; // Nothing is known of a longer pause between polls, so the line breaks there.
const HEIGHT = 100;

function unbrokenRuns(points) {
  const runs = [];
  points.forEach((point, index) => {
    if (!index || point.time - points[index - 1].time > MAX_GAP) runs.push([]);
    runs.at(-1).push(point);
  });
  return runs;
}

export function chart(name, kind) {
  const [now, limit, axis] = [html("strong"), html("span", { class: "muted" }), html("span")];
  const [area, line] = [svg("path", { class: "area" }), svg("path", { class: "line" })];
  const grid = svg("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0 ${y}H${SPAN}`).join("") });
  const plot = svg("svg", { viewBox: `0 0 ${SPAN} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" }, grid, area, line);
  let points = [];

  return {
    element: html(
      "figure",
      { class: `chart ${kind}`, "aria-label": name },
      html("figcaption", {}, name),
      html("p", {}, now, limit),
      plot,
      html("p", { class: "axis muted", "aria-hidden": true }, html("span", {}, `last ${SPAN} s`), axis),
    ),
    update(time, value, most) {
      points = [...points.filter((point) => point.time >= time - SPAN && point.time < time), { time, value }];
      const peak = Math.max(...points.map((point) => point.value));
      const x = (point) => (SPAN - (time - point.time)).toFixed(2);
      const y = (point) => (HEIGHT * (1 - point.value / (peak || 1))).toFixed(1);
      const trace = (run) => `M${run.map((point) => `${x(point)} ${y(point)}`).join("L")}`;
      const runs = unbrokenRuns(points);
      line.setAttribute("d", runs.map(trace).join(""));
      area.setAttribute("d", runs.map((run) => `${trace(run)}V${HEIGHT}H${x(run[0])}Z`).join(""));
      plot.setAttribute("aria-label", `The peak of the last ${SPAN} seconds is ${number(peak)}`);
      setText(now, number(value));
      setText(limit, most ? ` of ${number(most)}` : "");
      setText(axis, `peak ${number(peak)}`);
    },
  };
}
