// The messages of the open chat. The view follows a growing answer until the user scrolls up.

import { $, setChildren } from "./dom.js";
import { MessageView } from "./message.js";

const NEAR_END_PX = 24;

export class Transcript {
  #renderer;
  #actions;
  #views = new Map();
  #scroller = $("#scroller");
  #following = true;
  #lastTop = 0;

  constructor(renderer, actions) {
    this.#renderer = renderer;
    this.#actions = actions;
    const resizes = new ResizeObserver(() => this.#keepUp());
    resizes.observe($("#log"));
    resizes.observe(this.#scroller);
    this.#scroller.addEventListener("scroll", () => this.#onScroll());
    // What the user unfolds should stay where it is.
    $("#log").addEventListener("click", ({ target }) => {
      if (target.closest("summary")) this.#following = false;
    });
    $("#latest").addEventListener("click", () => this.follow());
  }

  show(conversation, shade) {
    const path = conversation.path();
    const children = conversation.children();
    const busy = Boolean(conversation.reply);
    const views = path.map((message, index) => {
      const images = conversation.images(message.images);
      const view = this.#views.get(message.id) ?? new MessageView(message, images, this.#renderer, this.#actions);
      const isLast = index === path.length - 1;
      const versions = children.get(message.parent) ?? [];
      const reply = isLast ? conversation.reply : null;
      const edit = conversation.chat.edits?.[message.id];
      view.show({ message, images, edit, versions, reply, busy, isFirst: index < 2, isLast, shade });
      return [message.id, view];
    });
    this.#views = new Map(views);
    setChildren(
      $("#log"),
      views.map(([, view]) => view.element),
    );
    $("#welcome").hidden = path.length > 0;
  }

  /** Shows what has been added to a message, if it is on the screen. */
  refresh(message) {
    this.#views.get(message.id)?.show();
  }

  focus(message) {
    this.#views.get(message.id)?.element.focus();
  }

  follow() {
    this.#following = true;
    this.#keepUp();
  }

  #distanceToEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    return scrollHeight - scrollTop - clientHeight;
  }

  #keepUp() {
    if (this.#following) this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#lastTop = this.#scroller.scrollTop;
    $("#latest").hidden = this.#distanceToEnd() < NEAR_END_PX;
  }

  #onScroll() {
    const distance = this.#distanceToEnd();
    const { scrollTop } = this.#scroller;
    // Text that shrinks also scrolls up, but leaves the view at the end.
    if (scrollTop < this.#lastTop && distance > 1) this.#following = false;
    else if (distance < NEAR_END_PX) this.#following = true;
    this.#lastTop = scrollTop;
    $("#latest").hidden = this.#following || distance < NEAR_END_PX;
    $("#alternatives").hidden = true;
  }
}
