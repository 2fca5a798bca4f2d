// A reply as formatted text. The server parses the Markdown, and nodes.js makes the elements.
//
// While a reply grows, only its last blocks are sent again, and at a bounded rate. What has arrived since then is shown
// as plain text, as is everything that the server cannot render.

import { element, setChildren, sleep } from "./dom.js";
import { build } from "./nodes.js";

const PAUSE_MS = 200;
const RETRY_MS = 3000;
const CHARACTERS_PER_MS = 16; // a long block, such as a whole program, is rendered less often
const OPEN_BLOCKS = 2; // the last block's first line may yet join the block before it, as "2" does when "2." arrives
const CONTAINERS = "p, h1, h2, h3, h4, h5, h6, ul, ol, li, blockquote, div, table, thead, tbody, tr, th, td, pre";

/**
 * Sends one text at a time, so that a long chat leaves the browser's other connections free. The newest goes first.
 * Each change has the browser paint the whole chat, so the results are given out in groups that double in size.
 */
export class Renderer {
  #api;
  #waiting = [];
  #groupSize = 1;
  #busy = false;

  constructor(api) {
    this.#api = api;
  }

  render(text) {
    return new Promise((resolve) => {
      this.#waiting.push({ text, resolve });
      this.#groupSize = 1;
      queueMicrotask(() => this.#work());
    });
  }

  async #work() {
    if (this.#busy) return;
    this.#busy = true;
    for (; this.#waiting.length; this.#groupSize *= 2) {
      const group = [];
      while (this.#waiting.length && group.length < this.#groupSize) {
        const { text, resolve } = this.#waiting.pop();
        const result = this.#api.json("markdown", { body: { text } }).then(({ blocks }) => blocks);
        await Promise.allSettled([result]);
        group.push({ resolve, result });
      }
      for (const { resolve, result } of group) resolve(result);
    }
    this.#busy = false;
  }
}

export class FormattedText {
  element = element("div", { class: "prose" });
  #renderer;
  #text = "";
  #finished = false;
  #blocks = []; // {json, element}
  #settled = { blocks: 0, characters: 0 }; // what no later text can change
  #rendered = 0; // characters that the blocks cover
  #pending = element("span", { class: "pending" });
  #state = "prompt"; // or "slow" for a long block, or "failed"
  #busy = false;
  #done = false;

  constructor(renderer) {
    this.#renderer = renderer;
  }

  /** `text` only grows. */
  show(text, finished) {
    text = text.replace(/\r\n?/g, "\n");
    if (text !== this.#text) this.#done = false;
    this.#text = text;
    this.#finished = finished;
    this.#showPending();
    this.#catchUp();
  }

  async #catchUp() {
    if (this.#busy) return;
    this.#busy = true;
    while (!this.#done && (this.#finished || this.#rendered < this.#text.trimEnd().length)) {
      try {
        await (this.#finished ? this.#renderAll() : this.#renderEnd());
      } catch (error) {
        this.#state = "failed";
        this.#showPending();
        if (error.status === 400 || error.status === 413) return; // it stays busy, since trying again cannot help
        await sleep(RETRY_MS);
        if (!this.element.isConnected) break;
      }
    }
    this.#busy = false;
  }

  /** A finished text is rendered whole, since a link's definition may stand far from its use. */
  async #renderAll() {
    const text = this.#text;
    this.#replaceBlocks(0, text ? await this.#renderer.render(text) : [], text);
    this.#done = text === this.#text;
  }

  async #renderEnd() {
    const text = this.#text;
    const { blocks: first, characters: start } = this.#settled;
    const end = text.slice(start);
    const blocks = await this.#renderer.render(end);
    const pause = Math.max(end.length / CHARACTERS_PER_MS, PAUSE_MS);
    this.#state = pause > PAUSE_MS ? "slow" : "prompt";
    this.#replaceBlocks(first, blocks, text);

    const settled = blocks.length - OPEN_BLOCKS;
    if (settled > 0) {
      const lines = end.split("\n", blocks[settled].line);
      this.#settled = { blocks: first + settled, characters: start + lines.join("\n").length + 1 };
    }
    for (let waited = 0; waited < pause && !this.#finished; waited += PAUSE_MS) await sleep(PAUSE_MS);
  }

  /** A block that has not changed keeps its element, and with it the user's selection. */
  #replaceBlocks(first, blocks, text) {
    const made = blocks.map(({ node }, index) => {
      const json = JSON.stringify(node);
      const old = this.#blocks[first + index];
      return old?.json === json ? old : { json, element: build(node) };
    });
    this.#blocks = [...this.#blocks.slice(0, first), ...made];
    this.#rendered = text.trimEnd().length;
    setChildren(
      this.element,
      this.#blocks.map((block) => block.element),
    );
    this.#showPending();
  }

  /** If the next rendering comes soon, only the present line is continued, so that no raw markup flashes by. */
  #showPending() {
    const rest = this.#text.slice(this.#rendered).trimEnd();
    const shown = this.#state === "prompt" && this.#blocks.length ? rest.split("\n", 1)[0] : rest;
    if (!shown) return this.#pending.remove();
    let place = this.element;
    this.#pending.remove();
    while (place.lastChild?.matches?.(CONTAINERS)) place = place.lastChild;
    this.#pending.textContent = shown;
    place.append(this.#pending);
  }
}
