// Asking for the API key.

import { $, setText } from "./dom.js";

const PRINTABLE_ASCII = /^[ -~]+$/; // all that the server takes as a key, and that a header can hold

export class KeyDialog {
  #dialog = $("#key");
  #field = $("#key input");

  /** `onAccepted` gets a key that the server took, and the server's props. */
  constructor(api, onAccepted) {
    $("form", this.#dialog).addEventListener("submit", async (event) => {
      event.preventDefault();
      const key = this.#field.value.trim();
      if (!PRINTABLE_ASCII.test(key)) return this.#refuse("A key has only ASCII letters, digits and signs.");
      try {
        onAccepted(key, await api.json("props", { key }));
        this.close();
      } catch (error) {
        this.#refuse(error.status === 401 ? "The server does not take that key." : error.message);
      }
    });
  }

  open() {
    if (!this.#dialog.open) this.#dialog.showModal();
  }

  close() {
    this.#field.value = "";
    setText($("#key-problem"), "");
    this.#dialog.close();
  }

  #refuse(reason) {
    setText($("#key-problem"), reason);
    this.#field.select();
  }
}
