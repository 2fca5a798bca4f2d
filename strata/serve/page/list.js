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
  #messages = null; // while there is a search: all messages, by their ids

  constructor(store) {
    this.#store = store;
    store.listen(({ saved: { chats = [], messages = [] }, deletedChat }) => {
      this.#chats.delete(deletedChat);
      for (const message of messages) this.#messages?.set(message.id, message);
      if (chats.length || deletedChat || this.#messages) this.#take(chats);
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
    if (!this.#search.value) this.#messages = null;
    else this.#messages ??= new Map((await this.#store.read("messages")).map((message) => [message.id, message]));
    this.#show();
  }

  #found() {
    const wanted = this.#search.value.trim().toLowerCase();
    const matches = (text) => text.toLowerCase().includes(wanted);
    const messages = [...(this.#messages?.values() ?? [])];
    const ids = new Set(messages.filter(({ content }) => matches(content)).map(({ chat }) => chat));
    return [...this.#chats.values()].filter((chat) => nameOf(chat) && (ids.has(chat.id) || matches(nameOf(chat))));
  }

  #show() {
    const periods = Map.groupBy(
      this.#found().sort((a, b) => b.updated - a.updated),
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
