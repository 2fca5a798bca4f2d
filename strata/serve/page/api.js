// Calls to the server.

/** `status` is 0 if the server could not be reached. `details` is the `error` of its reply. */
export class ApiError extends Error {
  constructor(status, details) {
    super(details.message);
    this.status = status;
    this.details = details;
  }
}

const unreachable = () => new ApiError(0, { message: "The server does not answer." });

export class Api {
  #getKey;

  constructor(getKey) {
    this.#getKey = getKey;
  }

  /** A GET, or with a body a POST. Every failure is an ApiError. */
  async json(path, { body, signal, key } = {}) {
    const response = await this.#call(path, body, signal, key);
    return response.json().catch(() => Promise.reject(unreachable()));
  }

  /** The events of a streamed reply. */
  async *stream(path, body, signal) {
    const response = await this.#call(path, body, signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let partial = "";
    for (;;) {
      const { done, value } = await reader.read().catch(() => ({ done: true }));
      if (done) throw new ApiError(0, { message: "The connection to the server was lost." });
      const frames = (partial + value).split("\n\n");
      partial = frames.pop();
      for (const frame of frames) {
        if (frame === "data: [DONE]") return;
        if (!frame.startsWith("data: ")) continue;
        const event = JSON.parse(withSeedsAsText(frame.slice("data: ".length)));
        if (event.error) throw new ApiError(500, event.error);
        yield event;
      }
    }
  }

  async #call(path, body, signal, key = this.#getKey()) {
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const options = { method: body ? "POST" : "GET", body: body && JSON.stringify(body), headers, signal };
    const response = await fetch(path, options).catch(() => Promise.reject(unreachable()));
    if (response.ok) return response;
    const reply = await response.json().catch(() => null); // a proxy's error is not JSON
    throw new ApiError(response.status, reply?.error ?? { message: `The server answered ${response.status}.` });
  }
}

/** A seed has 64 bits, and a JavaScript number 53. Inside a JSON string the quotes are escaped, so none matches. */
function withSeedsAsText(json) {
  return json.replace(/"seed":(\d+)/g, '"seed":"$1"');
}
