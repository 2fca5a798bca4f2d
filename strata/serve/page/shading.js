// A text shaded by probability. It is one stop for Tab, and the arrow keys move between its tokens.

import { $, element, percent, setText } from "./dom.js";
import { probabilityOf } from "./probabilities.js";

const MARGIN_PX = 8;

export class ShadedText {
  element = element("div", { class: "shaded", dir: "auto", role: "group", "aria-label": "Tokens; use the arrow keys" });
  #spans = [];
  #popup = $("#alternatives");
  #tabStop = null;

  constructor() {
    const on = (type, listener) => this.element.addEventListener(type, listener);
    const focused = () => (this.element.contains(document.activeElement) ? document.activeElement : null);
    on("pointerover", ({ target }) => this.#describe(target));
    on("pointerleave", () => this.#describe(focused()));
    on("focusin", ({ target }) => this.#select(target));
    on("focusout", () => this.#describe(null));
    on("keydown", (event) => this.#onKey(event));
  }

  /** `spans` only grows, and only its last one can change. */
  show(spans) {
    const tokens = this.element.children;
    const from = Math.max(this.#spans.length - 1, 0);
    this.#spans = [...spans];
    for (let index = from; index < spans.length; index++) {
      const token = tokens[index] ?? this.element.appendChild(element("span", { class: "token", tabindex: -1 }));
      token.dataset.index = index;
      token.style.setProperty("--doubt-share", percent(1 - probabilityOf(spans[index])));
      setText(token, spans[index].text);
      if (!this.#tabStop && token.textContent) this.#moveTabStop(token);
    }
  }

  #moveTabStop(token) {
    if (this.#tabStop) this.#tabStop.tabIndex = -1;
    this.#tabStop?.removeAttribute("aria-describedby");
    this.#tabStop = token;
    token.tabIndex = 0;
    token.setAttribute("aria-describedby", this.#popup.id);
  }

  #select(token) {
    this.#moveTabStop(token);
    this.#describe(token);
    // The focus may scroll the token into view, which hides the popup.
    requestAnimationFrame(() => token === document.activeElement && this.#describe(token));
  }

  #onKey(event) {
    if (event.key === "Escape") return this.#describe(null);
    const tokens = [...this.element.children].filter((token) => token.textContent);
    const at = tokens.indexOf(event.target);
    const to = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: tokens.length - 1 }[event.key];
    if (to === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    tokens[to]?.focus();
  }

  /** Shows a token's alternatives beside it. Anything else hides them. */
  #describe(token) {
    const popup = this.#popup;
    const span = this.#spans[token?.dataset.index];
    popup.hidden = !span;
    if (!span) return;
    popup.replaceChildren(...span.choices.map((choice, index) => table(choice, index, span.choices.length)));
    const place = token.getClientRects()[0] ?? token.getBoundingClientRect();
    const fitsBelow = place.bottom + popup.offsetHeight + 2 * MARGIN_PX < innerHeight;
    const top = fitsBelow ? place.bottom + MARGIN_PX : place.top - popup.offsetHeight - MARGIN_PX;
    const left = Math.min(place.left, innerWidth - popup.offsetWidth - MARGIN_PX);
    popup.style.translate = `${Math.max(left, MARGIN_PX)}px ${Math.max(top, MARGIN_PX)}px`;
  }
}

function table({ label, p, top }, index, count) {
  const chosen = top.findIndex((other) => other[0] === label && other[1] === p);
  const rows = (chosen < 0 ? [...top, [label, p]] : top).map(([text, probability], rank) => {
    const isChosen = rank === (chosen < 0 ? top.length : chosen);
    const name = element("th", { scope: "row" }, text, isChosen && element("span", { class: "unseen" }, " (chosen)"));
    const row = element("tr", isChosen ? { class: "chosen" } : {}, name, element("td", {}, share(probability)));
    row.style.setProperty("--bar", percent(probability));
    return row;
  });
  const caption = count > 1 && element("caption", {}, `Token ${index + 1} of ${count}`);
  return element("table", {}, caption, element("tbody", {}, ...rows));
}

const share = (probability) => (probability < 0.0005 ? "<0.1%" : percent(probability, 1));
