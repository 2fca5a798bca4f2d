// The list of chats: searching, renaming and deleting.

import { titleOf } from "./conversation.js";
import { $, element, iconButton, setChildren } from "./dom.js";

const DAY_MS = 24 * 60 * 60 * 1000;
const PERIODS = [
  ["Today", 0],
  ["Yesterday", 1],
  ["Last 7 days", 6],
  ["Last 30 days", 29],
  ["Older", Infinity],
];

export class ChatList {
  #store;
  #chats = new Map();
  #rows = new Map(); // by the chat's id: {name, element}
  #headings = new Map(PERIODS.map(([name]) => [name, element("h3", {}, name)]));
  #search = $("#search");
  #texts = null; // while there is a search: for each chat's id, its messages

  constructor(store) {
    this.#store = store;
    store.listen(({ saved: { chats = [] }, deletedChat }) => {
      this.#chats.delete(deletedChat);
      if (chats.length || deletedChat) this.#take(chats);
    });
    this.#search.addEventListener("input", () => this.#onSearch());
    addEventListener("hashchange", () => this.#show());
  }

  async load() {
    this.#take(await this.#store.read("chats"));
  }

  #take(chats) {
    for (const chat of chats) this.#chats.set(chat.id, chat);
    this.#show();
  }

  async #onSearch() {
    if (!this.#search.value) this.#texts = null;
    else this.#texts ??= Map.groupBy(await this.#store.read("messages"), (message) => message.chat);
    this.#show();
  }

  #matches(chat) {
    const wanted = this.#search.value.trim().toLowerCase();
    const messages = this.#texts?.get(chat.id) ?? [];
    return [nameOf(chat), ...messages.map(({ content }) => content)].some((text) =>
      text.toLowerCase().includes(wanted),
    );
  }

  #show() {
    const chats = [...this.#chats.values()].filter((chat) => nameOf(chat) && this.#matches(chat));
    const periods = Map.groupBy(
      chats.sort((a, b) => b.updated - a.updated),
      periodOf,
    );
    const rows = [...periods].flatMap(([name, group]) => [
      this.#headings.get(name),
      ...group.map((chat) => this.#row(chat)),
    ]);
    const nothing = element("p", {}, this.#search.value ? "No chat has those words." : "No chats yet.");
    setChildren($("#list"), rows.length ? rows : [nothing]);
  }

  #row(chat) {
    const { id } = chat;
    const name = nameOf(chat);
    if (this.#rows.get(id)?.name !== name) {
      const row = element(
        "div",
        { class: "row" },
        element("a", { href: `#${id}`, title: name, dir: "auto" }, name),
        iconButton("edit", `Rename “${name}”`, () => this.#rename(id)),
        iconButton("delete", `Delete “${name}”`, () => this.#confirmDelete(id)),
      );
      this.#rows.set(id, { name, element: row });
    }
    const row = this.#rows.get(id).element;
    $("a", row).setAttribute("aria-current", location.hash === `#${id}` && "page");
    return row;
  }

  #rename(id) {
    const { name, element: row } = this.#rows.get(id);
    const field = element("input", { value: name, "aria-label": "The chat’s name", maxlength: 200, dir: "auto" });
    const finish = (title) => {
      field.onblur = null;
      field.remove();
      if (title && title !== name && this.#chats.has(id))
        this.#store.save({ chats: [{ ...this.#chats.get(id), title }] });
    };
    field.onblur = () => finish(field.value.trim());
    field.onkeydown = (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      finish(event.key === "Enter" && field.value.trim());
      $("a", this.#rows.get(id).element).focus();
    };
    row.append(field);
    field.select();
    field.focus();
  }

  #confirmDelete(id) {
    const dialog = $("#confirm");
    $("p", dialog).textContent = `“${this.#rows.get(id).name}” cannot be brought back.`;
    $(".danger", dialog).onclick = () => {
      dialog.close();
      this.#store.deleteChat(id);
    };
    dialog.showModal();
  }
}

/** Empty for a chat that has nothing in it. */
function nameOf({ title, draft }) {
  const unsent = titleOf(draft.text) || (draft.images.length ? "Image" : "");
  return title || (unsent && `Unsent: ${unsent}`);
}

function periodOf({ updated }) {
  const midnight = new Date().setHours(0, 0, 0, 0);
  return PERIODS.find(([, days]) => updated >= midnight - days * DAY_MS)[0];
}
