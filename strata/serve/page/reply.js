// An answer on its way from the server into a message. Beside the fields of every message, that has:
//
//   reasoning, reasoningMs  the reasoning, and how long it took
//   ending   null while unfinished; else "done", "limit", "full", "stopped", "failed", "overflow" or "edited"
//   error    what to tell the user of a failure
//   used     the chat's tokens up to the end of this message. An overflow also has the model's `context`
//   tokens   for shading: {content, reasoning}, each a list of probabilities.js's spans
//   model, seed, timings  as the server gave them

import { SpanCollector } from "./probabilities.js";

const ALTERNATIVES = 5;
const SAVE_MS = 1000;
const PARTS = { content: "content", reasoning: "reasoning_content" }; // a message's keys, and the API's

export class Reply {
  #conversation;
  #abort = new AbortController();
  #collectors = null;
  #savedAt = 0;
  #reasoningSince = null;
  #discarded = false;
  #written = ""; // the reasoning and content of this stream
  progress = null; // of reading the prompt: {total, cache, processed, time_ms}

  /** The answer to the message whose id is `question`. It goes on from the text of `earlier`, if that is given. */
  constructor(conversation, question, earlier = {}) {
    const { content = "", reasoning = "", reasoningMs = 0, tokens } = structuredClone(earlier);
    const fields = { role: "assistant", content, reasoning, reasoningMs, tokens, ending: null };
    this.#conversation = conversation;
    this.message = conversation.newMessage(question, fields);
  }

  /** Resolves when the answer has ended, in whatever way. `onChange` is called as it grows. */
  async write(api, settings, context, onChange) {
    const { message } = this;
    this.#conversation.reply = this;
    this.#conversation.add({ ...message });
    try {
      for await (const chunk of api.stream("v1/chat/completions", this.#request(settings), this.#abort.signal)) {
        this.#take(chunk, context);
        // A save copies the whole message, so a long one with tokens is saved less often.
        const spans = message.tokens ? message.tokens.content.length + message.tokens.reasoning.length : 0;
        if (performance.now() - this.#savedAt > SAVE_MS + spans) this.#save();
        onChange();
      }
    } catch (error) {
      if (!message.ending) this.#fail(error);
    }
    this.#conversation.reply = null;
    this.#save();
    if (message.ending === "stopped") await this.#countWritten(api);
  }

  /** It is stored at once, since the page may be closing. */
  stop() {
    this.message.ending ??= "stopped";
    this.#abort.abort();
    this.#save();
  }

  /** Stops, and stores no more: the chat has been deleted. */
  discard() {
    this.#discarded = true;
    this.stop();
  }

  #save() {
    this.#savedAt = performance.now();
    if (!this.#discarded) this.#conversation.update(this.message);
  }

  #request(settings) {
    const { message } = this;
    const continues = Boolean(message.content || message.reasoning);
    const system = settings.get("system").trim();
    const said = this.#conversation.path().filter((turn) => turn.role === "user" || turn.content || turn.reasoning);

    // Tokens must cover the whole text, so an answer that began without them goes on without them.
    const shaded = settings.get("shade") && (!continues || Boolean(message.tokens));
    message.tokens = shaded ? (message.tokens ?? { content: [], reasoning: [] }) : undefined;
    if (shaded) {
      const { content, reasoning } = message.tokens;
      this.#collectors = { content: new SpanCollector(content), reasoning: new SpanCollector(reasoning) };
    }
    return {
      messages: [...(system ? [{ role: "system", content: system }] : []), ...said.map((turn) => this.#turn(turn))],
      stream: true,
      return_progress: true,
      continue_final_message: continues,
      ...(shaded && { logprobs: true, top_logprobs: ALTERNATIVES }),
      ...settings.requestFields(),
    };
  }

  #turn({ role, content, reasoning, images }) {
    const parts = this.#conversation.images(images).map(({ url }) => ({ type: "image_url", image_url: { url } }));
    if (parts.length && content) parts.push({ type: "text", text: content });
    return { role, content: parts.length ? parts : content, ...(reasoning && { reasoning_content: reasoning }) };
  }

  #take(chunk, context) {
    const { message } = this;
    const { delta, logprobs, finish_reason: reason } = chunk.choices[0];
    Object.assign(message, { model: chunk.model, seed: chunk.seed });
    if (chunk.prompt_progress) {
      this.progress = chunk.prompt_progress;
      message.used = this.progress.total;
    }
    for (const [part, key] of Object.entries(PARTS)) {
      message[part] += delta[key] ?? "";
      this.#written += delta[key] ?? "";
      for (const entry of logprobs?.[key] ?? []) this.#collectors[part].add(entry);
    }
    if (delta.content || delta.reasoning_content) this.progress = null;
    if (delta.reasoning_content) {
      this.#reasoningSince ??= performance.now() - message.reasoningMs;
      message.reasoningMs = performance.now() - this.#reasoningSince;
    }
    if (reason) {
      const { timings } = chunk;
      const used = timings.cache_n + timings.prompt_n + timings.predicted_n;
      const ending = reason !== "length" ? "done" : context && used >= context ? "full" : "limit";
      Object.assign(message, { timings, used, ending });
    }
  }

  #fail(error) {
    if (error.details?.code === "context_length_exceeded") {
      const { n_prompt_tokens: used, n_ctx: context } = error.details;
      Object.assign(this.message, { ending: "overflow", used, context });
    } else {
      const text = error.status === 401 ? "The server needs its API key." : error.message;
      Object.assign(this.message, { ending: "failed", error: text });
    }
  }

  /** A stream reports its length only at its end, so the text of a stopped one is counted afterwards. */
  async #countWritten(api) {
    const { message } = this;
    if (!message.used || !this.#written) return;
    const counted = await api.json("tokenize", { body: { content: this.#written } }).catch(() => null);
    message.used += counted?.tokens.length ?? 0;
    this.#save();
  }
}
