// Reads one streamed chat completion. The browser's EventSource cannot send a body or a key.

import { ApiError, lost, request } from "../api.js";
import { PING_INTERVAL_S, watchStream } from "./watchdog.js";

const DELIVERY = {
  stream: true,
  sse_ping_interval: PING_INTERVAL_S,
  return_progress: true,
  timings_per_token: true,
};

/** Yields the chunks. Throws an ApiError, or ConnectionLost if the stream breaks off or dies. */
export async function* streamChat(fields, stopped) {
  const connection = new AbortController();
  const heard = watchStream(connection.signal, () => connection.abort());
  const signal = AbortSignal.any([stopped, connection.signal]);
  try {
    const body = { ...fields, ...DELIVERY };
    const response = await request("v1/chat/completions", { body, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    let isDone = false;
    for (;;) {
      heard();
      const { value, done } = await reader.read().catch(lost);
      if (done) return isDone || lost(); // hanging up sooner would count as an abort
      const lines = (unfinished + value).split("\n");
      unfinished = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        if ((isDone = line === "data: [DONE]")) break;
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new ApiError(500, chunk);
        yield chunk;
      }
    }
  } finally {
    connection.abort();
  }
}
