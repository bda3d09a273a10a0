// Reads a streamed reply of OpenAI's routes, as pieces `{text, reasoning, isToken, finish, tokens}`.

import { reasonIn, send } from "../lib/api.js";

async function* textsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let read; !(read = await reader.read()).done; ) yield read.value;
}

async function* eventsOf(reply) {
  let rest = "";
  for await (const text of textsOf(reply)) {
    const lines = (rest + text).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield line.slice("data:".length).trim();
  }
}

export async function* generate({ path, body }, signal) {
  const reply = await send(path, { method: "POST", body, signal });
  if (!reply.headers.get("Content-Type")?.startsWith("text/event-stream")) {
    // A user's own handler may reply in any format.
    for await (const text of textsOf(reply)) yield { text };
    return;
  }
  let finished = !path.startsWith("v1/"); // Other routes mark no end.
  for await (const data of eventsOf(reply)) {
    if (data === "[DONE]") {
      finished = true;
      continue;
    }
    if (!path.startsWith("v1/")) {
      yield { text: `${data}\n` };
      continue;
    }
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(reasonIn(chunk));
    const choice = chunk.choices?.[0];
    finished ||= Boolean(choice?.finish_reason);
    yield {
      text: chunk.choices ? (choice?.text ?? choice?.delta?.content) : `${data}\n`,
      reasoning: choice?.delta?.reasoning_content,
      isToken: Boolean(choice) && !(choice.delta?.role && !choice.delta.content), // The role comes alone.
      finish: choice?.finish_reason,
      tokens: chunk.usage?.completion_tokens,
    };
  }
  if (!finished) throw new Error("the stream ended before the answer did");
}
