// Which servers of a Petals swarm hold which blocks. As in Petals, a span 4:8 ends before block 8.

import { html, redrawn } from "../lib/dom.js";
import { counted, duration, joined } from "../lib/format.js";

// Each run of blocks that have equally many usable servers.
function runsOf({ blocks, servers }) {
  const runs = [];
  for (let block = 0; block < blocks; block++) {
    const cover = servers.filter(({ start, end, objection }) => !objection && start <= block && block < end).length;
    if (runs.at(-1)?.cover === cover) runs.at(-1).end++;
    else runs.push({ start: block, end: block + 1, cover });
  }
  return runs;
}

const spell = ({ start, end }) => `${start}:${end}`;

function span(range, blocks, kind, text) {
  const element = html("span", { class: kind }, text);
  element.style.left = `${(100 * range.start) / blocks}%`;
  element.style.width = `${(100 * (range.end - range.start)) / blocks}%`;
  return element;
}

function serverRow(server, blocks) {
  const about = joined(spell(server), server.round_trip && duration(server.round_trip));
  return html(
    "li",
    {},
    html("p", {}, html("code", {}, `…${server.peer.slice(-6)}`), " ", html("span", { class: "muted" }, about)),
    html("div", { class: "track", "aria-hidden": true }, span(server, blocks, server.objection ? "unused" : "held")),
    server.objection && html("p", { class: "muted objection" }, `Not used, since ${server.objection}.`),
  );
}

function draw(swarm) {
  const { blocks, prefix } = swarm;
  const runs = runsOf(swarm);
  const gaps = runs.filter((run) => !run.cover);
  const least = Math.min(...runs.map((run) => run.cover));
  const verdict = gaps.length
    ? `No server holds blocks ${gaps.map(spell).join(", ")} of the ${blocks} of ${prefix}.`
    : `Each of the ${blocks} blocks of ${prefix} has at least ${counted(least, "server")}.`;
  const label = runs.map((run) => `blocks ${spell(run)}: ${counted(run.cover, "server")}`).join(", ");
  const spans = runs.map((run) => span(run, blocks, ["gap", "single"][run.cover] ?? "held", String(run.cover)));
  const strip = html("div", { class: "track cover", role: "img", "aria-label": label }, ...spans);
  const servers = swarm.servers.toSorted((a, b) => a.start - b.start || a.end - b.end || a.peer.localeCompare(b.peer));
  return [
    html("p", { class: gaps.length ? "failed" : "" }, verdict),
    html("ul", {}, html("li", {}, html("p", {}, "Servers per block"), strip), ...servers.map((one) => serverRow(one, blocks))),
  ];
}

export const swarmCoverage = () => redrawn(html("div", { class: "swarm" }), draw);
