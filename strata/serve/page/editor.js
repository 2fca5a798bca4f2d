// The form in which a message is edited.

import { element, fitHeight, isSendKey, textButton } from "./dom.js";
import { thumbnail } from "./images.js";

/** `onSubmit` gets the new `{content, images}`. */
export function editor(message, images, onCancel, onSubmit) {
  const kept = new Set(message.images);
  const thumbnails = images.map((image) => {
    const item = thumbnail(image, () => {
      kept.delete(image.id);
      item.remove();
      field.focus();
    });
    return item;
  });
  const field = element("textarea", { rows: 1, dir: "auto", "aria-label": "Edit the message" }, message.content);
  const submit = element("button", { class: "primary" }, message.role === "user" ? "Send" : "Save");
  const form = element(
    "form",
    { class: "editor box" },
    element("ul", { class: "images" }, ...thumbnails),
    element("div", { class: "growing" }, field),
    element("div", { class: "buttons" }, textButton("Cancel", onCancel), submit),
  );

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (field.value.trim() || kept.size) onSubmit({ content: field.value, images: [...kept] });
  });
  field.addEventListener("input", () => fitHeight(field));
  field.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) onCancel();
    if (!isSendKey(event)) return;
    event.preventDefault();
    form.requestSubmit();
  });
  fitHeight(field);
  queueMicrotask(() => {
    field.focus(); // once the caller has put the form on the page
    field.setSelectionRange(field.value.length, field.value.length);
  });
  return form;
}
