// The client side of ui/server/routes.py: post a request, and read its response as server-sent events.

const OFFLINE = { error: { key: "error.offline" } };
const TOO_LARGE = { error: { key: "error.too_large" } };

/**
 * Returns the final chunk of the response. Aborting `signal` also cancels the job on the server.
 * @param {string} name one of HANDLERS in ui/page.py
 * @param {object} request
 * @param {{ signal?: AbortSignal, onChunk?: (chunk: any) => void }} options
 * @returns {Promise<FinalChunk<Record<string, any>>>}
 */
export async function callServer(name, request, { signal, onChunk } = {}) {
  const init = { method: "POST", headers: { "Content-Type": "application/json" }, signal };
  const response = await fetch(`page/${name}`, { ...init, body: JSON.stringify(request) }).catch(() => null);
  if (response?.status === 413) return TOO_LARGE;
  if (!response?.ok || !response.body) return OFFLINE;

  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  while (true) {
    const received = await reader.read().catch(() => null);
    if (!received || received.done || signal?.aborted) return OFFLINE;
    const events = (buffer + received.value).split("\n\n");
    buffer = events.pop() ?? "";
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.done || chunk.error) return chunk;
      onChunk?.(chunk);
    }
  }
}

/** @param {Message | null | undefined} error */
export const isOffline = (error) => error === OFFLINE.error;

export async function waitForServer() {
  do await new Promise((resolve) => setTimeout(resolve, 1500));
  while (isOffline((await callServer("ping", {})).error));
}
