// Hands what each poll found to the parts of the page.

import { HttpError } from "./lib/api.js";
import { badge, byId, setText } from "./lib/dom.js";
import { keyForm } from "./page/key.js";
import { modelList } from "./models/models.js";
import { playground } from "./playground/playground.js";
import { startPolling } from "./page/poller.js";

const ELSEWHERE = {
  management: "This address serves only inference. The models and their controls are at /console on management_address.",
  inference: "This address serves only management. The playground is at /console on inference_address.",
};

const connection = badge(byId("connection"));
const [models, prompts] = [modelList(), playground()];
const key = keyForm(() => poller.keyChanged());
let lastSeen = null;
let fatal = null; // It outlasts the server.

function showFailure(failure) {
  const what = failure instanceof HttpError ? `The server’s address answers ${failure.message}` : "The server does not answer";
  const stale = lastSeen ? ` What you see is from ${lastSeen.toLocaleTimeString()}.` : "";
  connection.update([fatal ? "Exited" : "Unreachable", "bad"]);
  setText(byId("trouble"), fatal ? `The server has exited: ${fatal}` : `${what}.${stale} Trying again every second.`);
}

function show({ failure, apis, management, inference }) {
  document.body.classList.toggle("stale", Boolean(failure));
  if (failure) return showFailure(failure);
  lastSeen = new Date();
  const overview = management.data;
  fatal = overview?.fatal;
  const alarm = overview?.alarm && `${overview.alarm}, so /ping fails until the server is restarted.`;
  if (overview?.stopping) connection.update(["Shutting down", "warn"]);
  else connection.update(overview || inference.data ? ["Live", "good"] : ["Locked", "warn"]);
  setText(byId("trouble"), management.forbidden ?? inference.forbidden ?? (fatal ? `The server is exiting: ${fatal}` : alarm));
  setText(byId("elsewhere"), ELSEWHERE[Object.keys(ELSEWHERE).find((api) => !apis[api])]);
  setText(byId("version"), overview?.version);
  byId("skip").hidden = !(overview && inference.data);
  models.update(overview);
  prompts.update(inference.data, Boolean(apis.inference?.key));
  key.update(apis, management.locked, inference.locked);
}

const poller = startPolling(show);
