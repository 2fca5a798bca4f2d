// One chat. Its messages form a tree: an edit or a retry adds a version beside the old message, and replaces nothing.
// `path()` is both what the screen shows and what the model is sent, so the two cannot differ.

import { newId } from "./store.js";

const TITLE_CHARACTERS = 60;

export function titleOf(text) {
  const characters = [...text.trim().slice(0, 1000).split("\n")[0].replace(/\s+/g, " ")];
  return characters.slice(0, TITLE_CHARACTERS).join("") + (characters.length > TITLE_CHARACTERS ? "…" : "");
}

export class Conversation {
  #store;
  #messages = new Map();
  #images = new Map();
  reply = null; // the Reply that this tab is writing in it

  constructor(store, id) {
    this.#store = store;
    this.id = id;
    this.chat = { id, title: "", updated: 0, leaf: null, draft: { text: "", images: [] } };
  }

  async load() {
    const store = this.#store;
    const [chats, messages, images] = await Promise.all([
      store.read("chats"),
      store.read("messages", this.id),
      store.read("images", this.id),
    ]);
    this.take({ chats, messages, images });
  }

  /** Takes those of the store's records that are this chat's, and says whether the messages to show have changed. */
  take({ chats = [], messages = [], images = [] }) {
    const chat = chats.find(({ id }) => id === this.id);
    const own = (records) => records.filter((record) => record.chat === this.id);
    const { leaf } = this.chat;
    if (chat) this.chat = chat;
    for (const message of own(messages)) this.#messages.set(message.id, message);
    for (const image of own(images)) this.#images.set(image.id, image);
    return leaf !== this.chat.leaf || own(messages).length > 0;
  }

  /** The messages from the first to the last. A reply that is being written stays in view, whatever other tabs do. */
  path() {
    const path = [];
    let message = this.reply?.message ?? this.#newestAfter(this.#messages.get(this.chat.leaf));
    for (; message; message = this.#messages.get(message.parent)) path.push(message);
    return path.reverse();
  }

  /** For each message's id, its children, oldest first. The first messages are under null. */
  children() {
    const oldestFirst = [...this.#messages.values()].sort((a, b) => a.created - b.created);
    return Map.groupBy(oldestFirst, (message) => message.parent);
  }

  images(ids) {
    return ids.map((id) => this.#images.get(id)).filter(Boolean);
  }

  /** A message that is not yet part of the chat. `parent` is the id of the one before it, or null. */
  newMessage(parent, fields) {
    return { content: "", images: [], ...fields, id: newId(), chat: this.id, parent, created: Date.now() };
  }

  /** Adds a message, and makes it the last on the screen. `changes` are for the chat's own record. */
  add(message, changes = {}) {
    const title = this.chat.title || titleOf(message.content) || "Image";
    const chat = { ...this.chat, title, updated: Date.now(), leaf: message.id, ...changes };
    this.#store.save({ chats: [chat], messages: [message] });
  }

  /** Stores the present state of a message that is being written. */
  update(message) {
    this.#store.save({ messages: [{ ...message }] });
  }

  /** Shows a version of a message, with the newest of what followed it. */
  choose(message) {
    this.#store.save({ chats: [{ ...this.chat, leaf: message.id }] });
  }

  setDraft(text) {
    this.#saveDraft({ text });
  }

  /** Keeps a message's unfinished edit, or forgets it if `edit` is null. */
  setEdit(message, edit) {
    const edits = { ...this.chat.edits, [message.id]: edit };
    if (!edit) delete edits[message.id];
    this.#store.save({ chats: [{ ...this.chat, edits }] });
  }

  /** Adds `{name, url}`s to the unsent message. */
  attach(files) {
    const images = files.map(({ name, url }) => ({ id: newId(), chat: this.id, name, url }));
    this.#saveDraft({ images: [...this.chat.draft.images, ...images.map(({ id }) => id)] }, images);
  }

  detach(id) {
    this.#saveDraft({ images: this.chat.draft.images.filter((other) => other !== id) });
    this.#store.deleteImage(id);
  }

  #newestAfter(message) {
    const children = this.children();
    while (children.has(message?.id)) message = children.get(message.id).at(-1);
    return message;
  }

  #saveDraft(changes, images = []) {
    const updated = this.chat.leaf ? this.chat.updated : Date.now();
    this.#store.save({ chats: [{ ...this.chat, updated, draft: { ...this.chat.draft, ...changes } }], images });
  }
}
