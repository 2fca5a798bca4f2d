// One message on the screen.

import { $, copyButton, element, iconButton, setChildren, setText, textButton } from "./dom.js";
import { editor } from "./editor.js";
import { thumbnail } from "./images.js";
import { FormattedText } from "./markdown.js";
import { duration, endingOf, figuresOf, progressText } from "./outcome.js";
import { ShadedText } from "./shading.js";

const OFFERS = { retry: "Retry", continue: "Continue", new: "New chat", move: "Ask in a new chat" };

/** The content or the reasoning of an answer, formatted or shaded. */
class Part {
  element = element("div", { class: "part" });
  #formatted;
  #shaded = null;

  constructor(renderer) {
    this.#formatted = new FormattedText(renderer);
  }

  show(text, spans, finished) {
    if (spans) (this.#shaded ??= new ShadedText()).show(spans);
    else this.#formatted.show(text, finished);
    setChildren(this.element, [(spans ? this.#shaded : this.#formatted).element]);
  }
}

/**
 * `actions` has a function for each offer, and `edit`, `keepEdit` and `choose`. Each takes a message.
 * The state that `show` takes is {message, images, edit, versions, reply, busy, isFirst, isLast, shade}.
 */
export class MessageView {
  #actions;
  #state;
  #editor = null;
  #heading;
  #body;
  #footer = element("footer");
  #footerKey = "";

  constructor(message, images, renderer, actions) {
    const isQuestion = message.role === "user";
    this.#actions = actions;
    this.element = element("article", { class: isQuestion ? "question" : "answer", tabindex: -1 });
    this.#heading = element("h2", { class: "unseen" }, isQuestion ? "You" : "The model");
    this.#body = isQuestion ? new QuestionBody(message, images) : new AnswerBody(renderer);
  }

  show(state = this.#state) {
    const isNew = !this.#state;
    this.#state = state;
    if (isNew && state.edit) this.#openEditor(state.edit);
    this.#body.show(state);
    const { message, versions, reply, busy, isFirst, isLast } = state;
    const key = JSON.stringify([message.ending, versions.length, Boolean(reply), isFirst, isLast]);
    if (key !== this.#footerKey) this.#footer.replaceChildren(...(reply ? [] : this.#footerParts()));
    this.#footerKey = key;
    for (const group of this.#footer.querySelectorAll("fieldset")) group.disabled = busy;
    if (this.#editor) $(".primary", this.#editor).disabled = busy;
    this.element.setAttribute("aria-busy", Boolean(reply));
    setChildren(this.element, [this.#heading, ...(this.#editor ? [this.#editor] : [this.#body.element, this.#footer])]);
  }

  #footerParts() {
    const { message } = this.#state;
    const isAnswer = message.role === "assistant";
    const changes = element(
      "fieldset",
      {},
      iconButton("edit", "Edit", () => this.#edit()),
      isAnswer && iconButton("retry", "Retry", () => this.#actions.retry(this.#state.message)),
    );
    const buttons = element(
      "div",
      { class: "actions" },
      this.#versionPicker(),
      message.content && copyButton("Copy", () => this.#state.message.content),
      changes,
      message.timings && figures(message),
    );
    return [isAnswer && this.#ending(), buttons].filter(Boolean);
  }

  #ending() {
    const { message, isFirst, isLast } = this.#state;
    const ending = endingOf(message, isFirst);
    if (!ending) return null;
    const offers = isLast ? ending.offers : [];
    const buttons = offers.map((offer) => textButton(OFFERS[offer], () => this.#actions[offer](this.#state.message)));
    return element(
      "div",
      { class: ending.isProblem ? "ending problem" : "ending" },
      element("p", {}, ending.text),
      ...buttons,
    );
  }

  #versionPicker() {
    const { message, versions } = this.#state;
    if (versions.length < 2) return null;
    const at = versions.findIndex(({ id }) => id === message.id);
    const step = (icon, label, version) => {
      const button = iconButton(icon, label, () => this.#actions.choose(version));
      button.disabled = !version;
      return button;
    };
    return element(
      "fieldset",
      { class: "versions", "aria-label": "Versions" },
      step("left", "Previous version", versions[at - 1]),
      `${at + 1} / ${versions.length}`,
      step("right", "Next version", versions[at + 1]),
    );
  }

  #edit() {
    this.#openEditor(this.#state.message);
    this.show();
  }

  #openEditor({ content, images: ids }) {
    const { message, images } = this.#state;
    const close = () => {
      this.#editor = null;
      this.#actions.keepEdit(message, null);
      this.show();
      this.element.focus();
    };
    const kept = images.filter(({ id }) => ids.includes(id));
    this.#editor = editor(message.role, content, kept, {
      onChange: (changes) => this.#actions.keepEdit(message, changes),
      onSubmit: (changes) => this.#actions.edit(message, changes) && close(),
      onCancel: close,
    });
  }
}

class QuestionBody {
  constructor({ content }, images) {
    this.element = element(
      "div",
      {},
      images.length && element("ul", { class: "images" }, ...images.map((image) => thumbnail(image))),
      content && element("div", { class: "bubble", dir: "auto" }, content),
    );
  }

  show() {} // a question never changes
}

class AnswerBody {
  element = element("div");
  #state;
  #content;
  #reasoning;
  #summary = element("summary");
  #details;
  #progress = element("progress", { "aria-label": "Reading the prompt" });
  #progressText = element("span");
  #reading = element("div", { class: "reading" }, this.#progress, this.#progressText);
  #wasThinking = false;

  constructor(renderer) {
    this.#content = new Part(renderer);
    this.#reasoning = new Part(renderer);
    this.#details = element("details", { class: "reasoning" }, this.#summary, this.#reasoning.element);
    this.#details.addEventListener("toggle", () => this.show(this.#state));
  }

  show(state) {
    this.#state = state;
    const { message, reply, shade } = state;
    const tokens = shade ? message.tokens : null;
    const isThinking = Boolean(reply && !message.content);
    const isReading = Boolean(reply && (reply.progress || !(message.content || message.reasoning)));

    // The reasoning is open while it is written. It is not rendered while it is closed.
    if (isThinking !== this.#wasThinking && (isThinking || message.content)) this.#details.open = isThinking;
    this.#wasThinking = isThinking;
    setText(this.#summary, isThinking ? "Reasoning…" : `Reasoned for ${duration(message.reasoningMs)}`);
    const hasEnded = message.ending !== null;
    if (this.#details.open) this.#reasoning.show(message.reasoning, tokens?.reasoning, hasEnded);
    this.#content.show(message.content, tokens?.content, hasEnded);
    if (isReading) this.#showProgress(reply.progress);
    const parts = [message.reasoning && this.#details, this.#content.element, isReading && this.#reading];
    setChildren(this.element, parts.filter(Boolean));
  }

  #showProgress(progress) {
    setText(this.#progressText, progressText(progress));
    if (progress?.processed) this.#progress.value = progress.processed / progress.total;
  }
}

function figures(message) {
  const { summary, rows } = figuresOf(message);
  const entries = rows.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  const list = element("dl", { hidden: "" }, ...entries);
  const button = textButton(summary, () => button.setAttribute("aria-expanded", !list.toggleAttribute("hidden")), "");
  button.setAttribute("aria-expanded", false);
  return element("div", { class: "figures" }, button, list);
}
