// A request as a command for a POSIX shell. It names the key's variable, never the key, and files by their names.

import { urlOf } from "../lib/api.js";
import { Picture } from "./picture.js";

const MARK = `image-${Math.random()}`;

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function formField([name, value]) {
  if (!(value instanceof File)) return `--form-string ${quoted(`${name}=${value}`)}`;
  return `-F ${quoted(`${name}=@"./${value.name.replace(/["\\]/g, "\\$&")}"`)}`;
}

// The body as one word of the shell, which reads the images itself.
function jsonWord(body, pictures) {
  function marked(key, value) {
    if (!(this[key] instanceof Picture)) return value;
    pictures.push(this[key]);
    return this[key].prefix + MARK;
  }
  const [first, ...rest] = JSON.stringify(body, marked).split(MARK).map(quoted);
  return first + rest.map((after, index) => `"$(base64 < ${quoted(pictures[index].file.name)} | tr -d '\\n')"${after}`).join("");
}

export function curlCommand({ path, body }, needsKey) {
  const lines = [`curl -N ${quoted(urlOf(path))}`, needsKey && '-H "Authorization: Bearer $SERVING_API_KEY"'];
  const pictures = [];
  if (body instanceof FormData) {
    lines.push(...[...body].map(formField));
  } else if (typeof body === "string") {
    lines.push("-H 'Content-Type: application/json'", `--data-raw ${quoted(body)}`);
  } else {
    const word = jsonWord(body, pictures);
    lines.push("-H 'Content-Type: application/json'", pictures.length ? "-d @-" : `-d ${word}`);
    if (pictures.length) lines[0] = `printf %s ${word} | ${lines[0]}`; // An image is too long for an argument.
  }
  return lines.filter(Boolean).join(" \\\n  ");
}
