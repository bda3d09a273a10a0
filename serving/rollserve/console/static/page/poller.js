// Asks the server every second for what this address serves and the key allows.

import { HttpError, hasKey, send } from "../lib/api.js";

const INTERVAL = 1000;
const PATIENCE = 5000;
const FEEDS = { management: "console/overview", inference: "console/names" };

const get = async (path) => (await send(path, { signal: AbortSignal.timeout(PATIENCE) })).json();

// `show` gets `{apis, management, inference}`, each feed as `{data}`, `{locked}` or `{forbidden}`; or `{failure}`.
export function startPolling(show) {
  let apis, refused, timer;
  let turn = 0;

  async function read(api) {
    if (!apis[api]) return {};
    if (refused[api]) return refused[api]; // Asking again would only fill the server's log.
    if (apis[api].key && !hasKey()) return { locked: true };
    const known = refused;
    try {
      return { data: await get(FEEDS[api]) };
    } catch (error) {
      if (!(error instanceof HttpError && [401, 403].includes(error.status))) throw error;
      // Another key would help, unless it is the page's address that is refused.
      const wrongKey = error.status === 401 || error.message.includes("a named key");
      return (known[api] = wrongKey ? { locked: true } : { forbidden: error.message });
    }
  }

  async function look() {
    const offered = await get("console/apis");
    // They differ after a restart with other settings.
    if (JSON.stringify(offered) !== JSON.stringify(apis)) [apis, refused] = [offered, {}];
    const [management, inference] = await Promise.all([read("management"), read("inference")]);
    return { apis: offered, management, inference };
  }

  async function poll() {
    const mine = ++turn;
    clearTimeout(timer);
    const seen = await look().catch((failure) => ({ failure }));
    if (mine !== turn) return;
    if (seen.failure) refused = {};
    timer = setTimeout(poll, INTERVAL);
    show(seen);
  }

  poll();
  return {
    keyChanged() {
      refused = {};
      poll();
    },
  };
}
