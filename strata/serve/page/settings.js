// The settings. They hold for all chats and tabs. A number is kept and sent as text, so that a seed loses no digit.

import { $, element, setText } from "./dom.js";

const WHOLE = /^\d+$/;
const DECIMAL = /^(\d+\.?\d*|\.\d+)$/;

export class Settings {
  #store;
  #values = new Map();
  #form = $("#settings form");
  #numbers = [...this.#form.querySelectorAll("[inputmode]")];

  constructor(store) {
    this.#store = store;
    store.listen(({ saved }) => this.#take(saved.settings ?? []));
    for (const field of this.#numbers) field.after(element("small", { class: "problem", "aria-live": "polite" }));
    this.#form.addEventListener("submit", (event) => event.preventDefault());
    this.#form.addEventListener("input", ({ target }) => {
      this.set(target.name, target.type === "checkbox" ? target.checked : target.value);
    });
  }

  async load() {
    this.#take(await this.#store.read("settings"));
  }

  /** "" if it was never set. */
  get(name) {
    return this.#values.get(name) ?? "";
  }

  set(name, value) {
    this.#store.save({ settings: [{ id: name, value }] });
  }

  /** Shows the server's sampling settings in the fields that are empty. */
  showDefaults(defaults) {
    for (const field of this.#numbers) {
      const value = defaults[field.name];
      if (value != null)
        field.placeholder = field.name === "seed" ? "The server’s" : String(Number(value.toPrecision(6)));
    }
  }

  /** The first field whose value cannot be sent. */
  invalidField() {
    return this.#numbers.find(problemWith);
  }

  requestFields() {
    const fields = [...this.#numbers, this.#form.elements.reasoning_effort];
    return Object.fromEntries(fields.map((field) => [field.name, valueOf(field) || null]));
  }

  #take(records) {
    for (const { id, value } of records) {
      this.#values.set(id, value);
      const field = this.#form.elements[id];
      if (field?.type === "checkbox") field.checked = value;
      else if (field && field.value !== value) field.value = value;
      if (this.#numbers.includes(field)) {
        field.setAttribute("aria-invalid", Boolean(problemWith(field)));
        setText(field.nextSibling, problemWith(field));
      }
    }
    document.documentElement.dataset.theme = this.get("theme");
  }
}

/** Many keyboards have a decimal comma, and some type full-width digits. */
function valueOf(field) {
  const text = field.value.normalize("NFKC").trim();
  return field.inputMode === "decimal" ? text.replace(",", ".") : text;
}

function problemWith(field) {
  const text = valueOf(field);
  const { min, max } = field.dataset;
  const [pattern, toNumber, noun] =
    field.inputMode === "decimal" ? [DECIMAL, Number, "number"] : [WHOLE, BigInt, "whole number"];
  if (!text) return "";
  if (!pattern.test(text) || toNumber(text) < toNumber(min)) return `Give a ${noun} of ${min} or more.`;
  return toNumber(text) > toNumber(max) ? `Give ${max} at most.` : "";
}
