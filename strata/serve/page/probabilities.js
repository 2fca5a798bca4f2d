// A reply's log-probabilities as spans of text to shade: {text, choices: [{label, p, top: [[label, p]]}]}.
// A span is one token, or the several that spell one character between them, as is common in Japanese.

const REPLACEMENT = "\ufffd";

/** Adds the API's entries to a list of spans. */
export class SpanCollector {
  #spans;
  #partial = []; // the bytes of a character that the last token left unfinished

  constructor(spans) {
    this.#spans = spans;
  }

  add({ token, bytes, logprob, top_logprobs: top }) {
    if (!this.#partial.length) this.#spans.push({ text: "", choices: [] });
    const span = this.#spans.at(-1);
    span.text += token;
    span.choices.push({
      label: this.#label(bytes),
      p: Math.exp(logprob),
      top: top.map((other) => [this.#label(other.bytes), Math.exp(other.logprob)]),
    });
    this.#partial = split([...this.#partial, ...bytes]).rest;
  }

  /** The characters that a token would complete here, and in hexadecimal the bytes that make none. */
  #label(bytes) {
    const { text, rest } = split([...this.#partial, ...bytes]);
    if (!text || text.includes(REPLACEMENT)) return hexadecimal(bytes);
    return (
      text
        .replaceAll("\n", "↵")
        .replaceAll("\t", "⇥")
        .replace(/^ +| +$/g, visibleSpaces) + hexadecimal(rest)
    );
  }
}

export function probabilityOf(span) {
  return span.choices.reduce((product, { p }) => product * p, 1);
}

/** The whole characters of UTF-8 `bytes`, and the bytes of an unfinished one at their end. */
function split(bytes) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const text = decoder.decode(Uint8Array.from(bytes), { stream: true });
  const unfinished = decoder.decode() !== "";
  return { text, rest: unfinished ? bytes.slice(bytes.findLastIndex((byte) => byte >= 0xc0)) : [] };
}

const visibleSpaces = (spaces) => "␣".repeat(spaces.length);

function hexadecimal(bytes) {
  return bytes.length ? `‹${bytes.map((byte) => byte.toString(16).toUpperCase().padStart(2, "0")).join(" ")}›` : "";
}
