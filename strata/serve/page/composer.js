// The box in which a message is written. Its text and images are the open chat's draft, so they are kept as well.

import { $, counted, fitHeight, isSendKey, isTouchScreen, number, percent, setIcon, setText } from "./dom.js";
import { readImage, thumbnail } from "./images.js";

const CROWDED_SHARE = 0.9;
const USES_ESCAPE = ":modal, input, select, .editor, .shaded"; // there it closes something, and stops no answer

export class Composer {
  #conversation;
  #notices;
  #field = $("#prompt");
  #sees = false;
  #shownImages = "";
  #reading = Promise.resolve();

  /** `onSend` is called for an empty draft too. */
  constructor(notices, onSend) {
    this.#notices = notices;
    const field = this.#field;
    const send = () => this.#reading.then(() => this.#conversation.reply || onSend());

    field.addEventListener("input", () => {
      this.#conversation.setDraft(field.value);
      fitHeight(field);
    });
    field.addEventListener("keydown", (event) => {
      if (!isSendKey(event)) return;
      event.preventDefault();
      if (!event.repeat) send();
    });
    addEventListener("keydown", ({ key, isComposing, target }) => {
      if (key === "Escape" && !isComposing && !target.closest(USES_ESCAPE)) this.#conversation?.reply?.stop();
    });
    $("#send").addEventListener("click", (event) => {
      event.preventDefault();
      if (event.detail > 1) return; // the second half of a double click would undo the first
      if (this.#conversation.reply) this.#conversation.reply.stop();
      else send();
    });
    this.#acceptImages();
  }

  show(conversation, { sees, context, canRetry }) {
    this.#conversation = conversation;
    this.#sees = sees;
    const { draft } = conversation.chat;
    if (this.#field.value !== draft.text) {
      this.#field.value = draft.text;
      fitHeight(this.#field);
    }
    this.#field.placeholder = `Write a message${canRetry && !isTouchScreen() ? ", or press Enter to retry" : ""}`;
    setIcon($("#send"), ...(conversation.reply ? ["stop", "Stop"] : ["up", "Send"]));
    $("#attach").hidden = !sees;
    this.#showImages(draft.images);
    showContext(conversation.path().findLast((message) => message.used)?.used, context);
  }

  /** On a touch screen the focus would bring up the keyboard, over the answer. */
  focus() {
    if (!isTouchScreen()) this.#field.focus();
  }

  #showImages(ids) {
    if (String(ids) === this.#shownImages) return;
    this.#shownImages = String(ids);
    const conversation = this.#conversation;
    const remove = (image) => {
      conversation.detach(image.id);
      this.focus();
    };
    $("#attached").replaceChildren(...conversation.images(ids).map((image) => thumbnail(image, () => remove(image))));
  }

  #acceptImages() {
    const picker = $("#attach-files");
    $("#attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#attach([...picker.files]);
      picker.value = "";
    });
    this.#field.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      const isDocument = types.includes("text/plain") && types.includes("text/html"); // office programs add a picture
      if (!files.length || isDocument) return;
      event.preventDefault();
      this.#attach([...files]);
    });
    addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    addEventListener("drop", (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#attach([...event.dataTransfer.files]);
    });
  }

  /** Sending waits for `#reading`, so that Enter right after a paste does not leave the image behind. */
  #attach(files) {
    const conversation = this.#conversation;
    const complain = (text) => this.#notices.show("images", text, { Dismiss: () => this.#notices.clear("images") });
    this.#notices.clear("images");
    if (!this.#sees) return complain("Only images can be attached, and this model takes none. Text can be pasted.");
    for (const file of files) {
      this.#reading = this.#reading
        .then(async () => conversation.attach([await readImage(file)]))
        .catch((error) => complain(error.message));
    }
  }
}

function showContext(used, context) {
  const place = $("#context");
  place.hidden = !(used && context);
  if (place.hidden) return;
  const share = used / context;
  place.style.setProperty("--bar", `${100 * share}%`);
  place.classList.toggle("crowded", share >= CROWDED_SHARE);
  setText($(".share", place), `${share < 0.01 ? "Under 1%" : percent(share)} of the context`);
  place.title = `This chat takes ${number(used)} of the ${counted(context, "token")} that the model can keep in view.`;
}
