// A request as a command for a POSIX shell. It names the key's variable, never the key.

import { urlOf } from "../lib/api.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curlCommand({ path, body }, needsKey) {
  const lines = [
    `curl -N ${quoted(urlOf(path))}`,
    needsKey && '-H "Authorization: Bearer $SERVING_API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d ${quoted(JSON.stringify(body))}`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}
