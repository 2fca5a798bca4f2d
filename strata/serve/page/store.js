// What the browser keeps, in IndexedDB. Each table holds records with an `id`:
//
//   chats     {id, title, updated, leaf, draft: {text, images}, edits}  `leaf` picks the versions that are shown, and
//             `edits`, if present, has the unfinished edits by their messages' ids, each as {content, images}
//   messages  {id, chat, parent, created, role, content, images, ...}  see conversation.js and reply.js
//   images    {id, chat, name, url}  `url` is a data: URL
//   settings  {id, value}
//
// Only the tab that made a message ever writes it, so tabs cannot overwrite each other's messages.

export const VERSION = 1;
export const CHAT_TABLES = ["chats", "messages", "images"];
const TABLES = [...CHAT_TABLES, "settings"];

/** Not `crypto.randomUUID`, which a page from another machine lacks without TLS. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(10)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/**
 * Tells its listeners of every change, in this tab or another: `{saved: {table: records}, deletedChat, remote}`.
 * A record that cannot be written stays in memory, is read like the others, and is tried again with each later write.
 */
export class Store {
  #database;
  #onProblem;
  #unsaved = Object.fromEntries(TABLES.map((table) => [table, new Map()]));
  #listeners = [];
  #otherTabs = new BroadcastChannel(`strata-${VERSION}`);
  problem = null; // the error that keeps records from being written

  /** `onProblem` is called whenever `problem` changes. */
  static async open(onProblem) {
    const store = new Store();
    store.#onProblem = onProblem;
    store.#otherTabs.onmessage = ({ data }) => store.#receive(data);
    try {
      const request = indexedDB.open("strata", VERSION);
      request.onupgradeneeded = () => createTables(request.result);
      store.#database = await resultOf(request);
      store.#database.onversionchange = () => store.#database.close(); // lets a newer page upgrade the tables
    } catch (error) {
      store.#setProblem(error);
    }
    return store;
  }

  get hasUnsaved() {
    return TABLES.some((table) => this.#unsaved[table].size);
  }

  listen(listener) {
    this.#listeners.push(listener);
  }

  /** A table's records, or only one chat's. */
  async read(table, chat) {
    const unsavedBefore = [...this.#unsaved[table].values()]; // they may be written while this waits
    const stored = await this.#stored(table, chat).catch(() => []);
    const unsaved = [...unsavedBefore, ...this.#unsaved[table].values()];
    const records = [...stored, ...unsaved.filter((record) => !chat || record.chat === chat)];
    return [...new Map(records.map((record) => [record.id, record])).values()];
  }

  /** Takes `{table: records}`. The listeners of this tab hear of them at once. */
  save(saved) {
    for (const [table, records] of Object.entries(saved)) {
      for (const record of records) this.#unsaved[table].set(record.id, record);
    }
    this.#tell({ saved });
    return this.flush();
  }

  /** Writes all that is unsaved in one transaction, so that no stored record refers to one that is missing. */
  async flush() {
    if (!this.#database) return;
    const saved = Object.fromEntries(TABLES.map((table) => [table, [...this.#unsaved[table].values()]]));
    const written = await this.#write((transaction) => {
      for (const table of TABLES) for (const record of saved[table]) transaction.objectStore(table).put(record);
      transaction.commit(); // without waiting for this page, which may be closing
    });
    if (!written) return;
    for (const table of TABLES) {
      const unsaved = this.#unsaved[table];
      for (const record of saved[table]) if (unsaved.get(record.id) === record) unsaved.delete(record.id);
    }
    this.#setProblem(null);
    this.#otherTabs.postMessage({ saved });
  }

  async deleteImage(id) {
    this.#unsaved.images.delete(id);
    await this.#write((transaction) => transaction.objectStore("images").delete(id));
    await this.flush();
  }

  async deleteChat(id) {
    this.#forget(id);
    this.#tell({ saved: {}, deletedChat: id });
    this.#otherTabs.postMessage({ saved: {}, deletedChat: id });
    await this.#write((transaction) => {
      transaction.objectStore("chats").delete(id);
      for (const table of [transaction.objectStore("messages"), transaction.objectStore("images")]) {
        table.index("chat").getAllKeys(id).onsuccess = ({ target }) =>
          target.result.forEach((key) => table.delete(key));
      }
    });
    await this.flush();
  }

  async #stored(table, chat) {
    const records = this.#database.transaction(table).objectStore(table);
    return resultOf(chat ? records.index("chat").getAll(chat) : records.getAll());
  }

  /** Whether the transaction that `fill` fills was committed. */
  async #write(fill) {
    if (!this.#database) return false;
    try {
      await new Promise((resolve, reject) => {
        const transaction = this.#database.transaction(TABLES, "readwrite");
        transaction.oncomplete = resolve;
        transaction.onabort = () => reject(transaction.error);
        fill(transaction);
      });
      return true;
    } catch (error) {
      this.#setProblem(error);
      return false;
    }
  }

  /** Another tab's change. A record that this tab has yet to write is newer, and stays. */
  #receive({ saved, deletedChat }) {
    if (deletedChat) this.#forget(deletedChat);
    for (const table in saved) saved[table] = saved[table].filter((record) => !this.#unsaved[table].has(record.id));
    this.#tell({ saved, deletedChat, remote: true });
  }

  #forget(chat) {
    for (const unsaved of Object.values(this.#unsaved)) {
      for (const record of unsaved.values()) if ((record.chat ?? record.id) === chat) unsaved.delete(record.id);
    }
  }

  #tell(change) {
    for (const listener of this.#listeners) listener(change);
  }

  #setProblem(error) {
    if (error?.name === this.problem?.name) return;
    this.problem = error;
    this.#onProblem(error);
  }
}

function createTables(database) {
  for (const name of TABLES) {
    const table = database.createObjectStore(name, { keyPath: "id" });
    if (name === "messages" || name === "images") table.createIndex("chat", "chat");
  }
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
