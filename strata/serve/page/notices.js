// The notices above the chat. There is one at most for each topic.

import { $, element, textButton } from "./dom.js";

export class Notices {
  #shown = new Map();

  /** `actions` has a function for each button's label. */
  show(topic, text, actions = {}) {
    this.clear(topic);
    const buttons = Object.entries(actions).map(([label, action]) => textButton(label, action));
    this.#shown.set(topic, element("div", { class: "notice" }, element("p", {}, text), ...buttons));
    $("#notices").append(this.#shown.get(topic));
  }

  clear(topic) {
    this.#shown.get(topic)?.remove();
  }
}
