// The panels beside the chat. Where there is room a panel is docked; elsewhere it is a modal dialog over the chat.

import { $ } from "./dom.js";

/** Panels that share one side of the window, so that one at most is open. */
export class Side {
  #name;
  #panels;
  #hasRoom;
  #settings;

  /** It docks from a width of `minWidth`. There the first of `ids` is open, until the user chooses otherwise. */
  constructor(name, ids, minWidth, settings) {
    this.#name = `${name} panel`;
    this.#panels = ids.map((id) => $(`#${id}`));
    this.#hasRoom = matchMedia(`(min-width: ${minWidth})`);
    this.#settings = settings;
    for (const panel of this.#panels) {
      buttonOf(panel).addEventListener("click", () => this.open(panel.open ? "none" : panel.id));
      $("[data-close]", panel).addEventListener("click", () => this.open("none"));
      panel.addEventListener("close", () => buttonOf(panel).setAttribute("aria-expanded", panel.open));
      panel.addEventListener("click", (event) => isOnBackdrop(event, panel) && panel.close());
    }
    this.#hasRoom.addEventListener("change", () => this.#restore());
    this.#restore();
  }

  /** Opens the panel with that id, and closes the others. */
  open(id) {
    if (this.#hasRoom.matches) this.#settings.set(this.#name, id);
    this.#show(id);
    if (this.#hasRoom.matches) $(`#${id} :is(input, textarea, .outlined)`)?.focus();
  }

  /** Closes a panel that covers the chat. */
  uncover() {
    if (!this.#hasRoom.matches) this.#show("none");
  }

  #restore() {
    this.#show("none");
    if (this.#hasRoom.matches) this.#show(this.#settings.get(this.#name) || this.#panels[0].id);
  }

  #show(id) {
    for (const panel of this.#panels) {
      if (panel.id !== id) panel.close();
      else if (this.#hasRoom.matches)
        panel.open = true; // unlike `show()`, this leaves the focus where it is
      else if (!panel.open) panel.showModal();
      buttonOf(panel).setAttribute("aria-expanded", panel.open);
    }
  }
}

const buttonOf = (panel) => $(`[aria-controls="${panel.id}"]`);

function isOnBackdrop({ target, clientX }, panel) {
  const { left, right } = panel.getBoundingClientRect();
  return target === panel && panel.matches(":modal") && (clientX < left || clientX > right);
}
