// The open chat, and what the user can do in it. The address's fragment is its id.

import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { $, setText } from "./dom.js";
import { Renderer } from "./markdown.js";
import { endingOf } from "./outcome.js";
import { Reply } from "./reply.js";
import { newId } from "./store.js";
import { Transcript } from "./transcript.js";

const EMPTY_DRAFT = { text: "", images: [] };

export class Chat {
  #store;
  #api;
  #settings;
  #server;
  #composer;
  #transcript;
  #conversation;
  #loaded = new Map(); // the open conversation, and those in which an answer goes on in the background
  #mayAsk;

  /** `mayAsk` says whether a request can be sent, and if not, shows the user what is missing. */
  constructor({ store, api, settings, server, notices, mayAsk }) {
    this.#store = store;
    this.#api = api;
    this.#settings = settings;
    this.#server = server;
    this.#mayAsk = mayAsk;
    this.#conversation = new Conversation(store, newId());
    this.#composer = new Composer(notices, () => this.#send());
    this.#transcript = new Transcript(new Renderer(api), {
      retry: (answer) => this.#mayAsk() && this.#answer(answer.parent),
      continue: (answer) => this.#mayAsk() && this.#answer(answer.parent, answer),
      edit: (message, changes) => this.#edit(message, changes),
      keepEdit: (message, edit) => this.#conversation.setEdit(message, edit),
      choose: (version) => this.#choose(version),
      new: () => this.startNew(),
      move: () => this.#moveQuestion(),
    });
    store.listen((change) => this.#onChange(change));
    addEventListener("hashchange", () => this.open());
    addEventListener("pagehide", () => this.#loaded.forEach(({ reply }) => reply?.stop()));
  }

  /** Opens the chat that the address names, or a new one. */
  async open() {
    if (!location.hash) history.replaceState(null, "", `#${newId()}`);
    const id = location.hash.slice(1);
    const conversation = this.#loaded.get(id) ?? new Conversation(this.#store, id);
    if (!this.#loaded.has(id)) {
      this.#loaded.set(id, conversation);
      await conversation.load();
    }
    if (location.hash === `#${id}`) this.#switchTo(conversation);
  }

  startNew() {
    this.#switchTo(new Conversation(this.#store, newId()));
    location.hash = this.#conversation.id;
  }

  show() {
    this.#transcript.show(this.#conversation, this.#settings.get("shade"));
    this.#showDraftAndTitle();
  }

  #showDraftAndTitle() {
    const conversation = this.#conversation;
    const { context, sees } = this.#server;
    this.#composer.show(conversation, { sees, context, canRetry: Boolean(this.#unanswered()) });
    setText($("#title"), conversation.chat.title || "New chat");
    document.title = conversation.chat.title ? `${conversation.chat.title} · Strata` : "Strata";
  }

  #switchTo(conversation) {
    for (const other of this.#loaded.values()) if (!other.reply) this.#loaded.delete(other.id);
    this.#loaded.set(conversation.id, conversation);
    this.#conversation = conversation;
    this.show();
    this.#transcript.follow();
    this.#composer.focus();
  }

  #onChange({ saved, deletedChat }) {
    const changed = [...this.#loaded.values()].filter((conversation) => conversation.take(saved));
    if (changed.includes(this.#conversation) || saved.settings?.length) this.show();
    else this.#showDraftAndTitle();
    this.#loaded.get(deletedChat)?.reply?.discard();
    this.#loaded.delete(deletedChat);
    if (deletedChat === this.#conversation.id) this.startNew();
  }

  /** The last answer, if it failed or never began. An empty message then asks for it again. */
  #unanswered() {
    const last = this.#conversation.path().at(-1);
    if (this.#conversation.reply || last?.role !== "assistant") return null;
    return last.ending === "failed" || (last.ending !== "overflow" && !last.content && !last.reasoning) ? last : null;
  }

  #send() {
    const conversation = this.#conversation;
    const { text, images } = conversation.chat.draft;
    if (text.trim() || images.length) {
      if (!this.#mayAsk()) return;
      const last = conversation.path().at(-1);
      const question = conversation.newMessage(last?.id ?? null, { role: "user", content: text, images });
      conversation.add(question, { draft: EMPTY_DRAFT });
      navigator.storage?.persist(); // asks the browser not to evict the chats when its disk runs low
      this.#answer(question.id);
    } else if (this.#unanswered() && this.#mayAsk()) {
      this.#answer(this.#unanswered().parent);
    }
  }

  /** Whether the edit was taken. */
  #edit(message, changes) {
    const conversation = this.#conversation;
    const isQuestion = message.role === "user";
    if (conversation.reply || (isQuestion && !this.#mayAsk())) return false;
    const { role, reasoning, reasoningMs } = message;
    const fields = isQuestion ? { role } : { role, reasoning, reasoningMs, ending: "edited" };
    const version = conversation.newMessage(message.parent, { ...fields, ...changes });
    conversation.add(version);
    if (isQuestion) this.#answer(version.id);
    else this.#transcript.focus(version);
    return true;
  }

  #choose(version) {
    this.#conversation.choose(version);
    this.#transcript.focus(version);
  }

  /** Starts a new chat with the question that did not fit into this one. */
  #moveQuestion() {
    const question = this.#conversation.path().at(-2);
    const images = this.#conversation.images(question.images);
    this.startNew();
    this.#conversation.attach(images);
    this.#conversation.setDraft(question.content);
  }

  async #answer(question, earlier) {
    const conversation = this.#conversation;
    const { context } = this.#server;
    const reply = new Reply(conversation, question, earlier);
    const writing = reply.write(this.#api, this.#settings, context, () => this.#transcript.refresh(reply.message));
    this.#transcript.follow();
    this.#composer.focus();
    setText($("#announcer"), "The model is answering.");
    await writing;
    const ending = endingOf(reply.message, conversation.path().length <= 2);
    setText($("#announcer"), ending?.text ?? reply.message.content);
  }
}
