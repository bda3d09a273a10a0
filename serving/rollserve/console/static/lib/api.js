// Requests to the server that sent this page, and the key that goes with them.

const ROOT = new URL("../..", import.meta.url); // A proxy may have put a prefix before /console.
const STORED_KEY = "rollserve key";

let key = withStorage((storage) => storage.getItem(STORED_KEY));

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // The browser allows no storage: the key lasts until a reload.
  }
}

export const hasKey = () => Boolean(key);

export function setKey(text) {
  key = text;
  withStorage((storage) => (text ? storage.setItem(STORED_KEY, text) : storage.removeItem(STORED_KEY)));
}

export class HttpError extends Error {
  constructor(status, reason) {
    super(`${status}: ${reason}`);
    this.status = status;
  }
}

// OpenAI's shape, or one of DJL's two.
export const reasonIn = (document) => document.error?.message ?? document.error ?? document.message;

async function httpError(reply) {
  const text = await reply.text();
  let reason;
  try {
    reason = reasonIn(JSON.parse(text));
  } catch {
    reason = null; // It is from a proxy, or from a handler.
  }
  return new HttpError(reply.status, typeof reason === "string" ? reason : text.slice(0, 500) || reply.statusText);
}

export const urlOf = (path) => new URL(path, ROOT).href;

export async function send(path, { method = "GET", body, signal } = {}) {
  const isForm = body instanceof FormData;
  const headers = body && !isForm ? { "Content-Type": "application/json" } : {};
  if (body && !isForm && typeof body !== "string") body = JSON.stringify(body);
  // A header is bytes, and the server compares them with its key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const reply = await fetch(urlOf(path), { method, headers, signal, body });
  if (!reply.ok) throw await httpError(reply);
  return reply;
}

export function modelPath({ modelName, version }) {
  return ["models", modelName, version].filter(Boolean).map(encodeURIComponent).join("/");
}

// `fetch` says no more than "Failed to fetch".
export const explain = (error) => (error instanceof TypeError ? "the connection to the server failed" : error.message);
