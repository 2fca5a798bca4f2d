// The form in which a message is edited.

import { element, fitHeight, isSendKey, textButton } from "./dom.js";
import { thumbnail } from "./images.js";

/** `onChange` and `onSubmit` get the new `{content, images}`. */
export function editor(role, content, images, { onChange, onSubmit, onCancel }) {
  const kept = new Set(images.map(({ id }) => id));
  const changes = () => ({ content: field.value, images: [...kept] });
  const thumbnails = images.map((image) => {
    const item = thumbnail(image, () => {
      kept.delete(image.id);
      item.remove();
      field.focus();
      onChange(changes());
    });
    return item;
  });
  const field = element("textarea", { rows: 1, dir: "auto", "aria-label": "Edit the message" }, content);
  const submit = element("button", { class: "primary" }, role === "user" ? "Send" : "Save");
  const form = element(
    "form",
    { class: "editor box" },
    element("ul", { class: "images" }, ...thumbnails),
    element("div", { class: "growing" }, field),
    element("div", { class: "buttons" }, textButton("Cancel", onCancel), submit),
  );

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (field.value.trim() || kept.size) onSubmit(changes());
  });
  field.addEventListener("input", () => {
    onChange(changes());
    fitHeight(field);
  });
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
