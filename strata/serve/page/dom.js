// Making elements and formatting figures. A string only ever becomes a text node.

const SVG = "http://www.w3.org/2000/svg";
const COPIED_MS = 1500;
const ENOUGH_TO_FILL = 5000; // characters

export const $ = (selector, root = document) => root.querySelector(selector);
export const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

export const number = (value, digits = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });
export const percent = (share, digits = 0) => `${number(100 * share, digits)}%`;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

/** Leaves an unchanged text alone, so that a selection in it stays and a screen reader does not repeat it. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Makes `wanted` the children of `parent`. Those that are in place are not moved, so they keep the focus. */
export function setChildren(parent, wanted) {
  const kept = new Set(wanted);
  for (const child of [...parent.childNodes]) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of wanted) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

/** Gives a button one of index.html's icons. A button without text is named by `label`. */
export function setIcon(target, name, label = target.getAttribute("aria-label")) {
  if (!$("use", target)) {
    const icon = document.createElementNS(SVG, "svg");
    icon.setAttribute("aria-hidden", "true");
    icon.append(document.createElementNS(SVG, "use"));
    target.prepend(icon);
  }
  $("use", target).setAttribute("href", `#icon-${name}`);
  if (label) for (const attribute of ["aria-label", "title"]) target.setAttribute(attribute, label);
}

export function textButton(label, onClick, className = "outlined") {
  const made = element("button", { type: "button", class: className }, label);
  made.addEventListener("click", onClick);
  return made;
}

export function iconButton(icon, label, onClick) {
  const made = textButton("", onClick, "");
  setIcon(made, icon, label);
  return made;
}

export function copyButton(label, getText) {
  const made = iconButton("copy", label, async () => {
    await copy(getText());
    made.focus();
    setIcon(made, "check", "Copied");
    await sleep(COPIED_MS);
    setIcon(made, "copy", label);
  });
  return made;
}

/** A page from another machine without TLS has no `navigator.clipboard`. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const field = element("textarea", { class: "unseen", readonly: "" }, text);
  document.body.append(field);
  field.select();
  document.execCommand("copy");
  field.remove();
}

/** Makes a text area in a `.growing` as high as its text: the style sheet lays an unseen copy of that behind it. */
export function fitHeight(field) {
  field.parentElement.dataset.text = field.value.slice(0, ENOUGH_TO_FILL);
}

export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** Whether a key press sends a message. On a touch screen Enter starts a new line, since there is no Shift+Enter. */
export function isSendKey(event) {
  const confirmsComposition = event.isComposing || event.keyCode === 229; // the latter is Safari's sign
  if (event.key !== "Enter" || event.shiftKey || confirmsComposition) return false;
  return event.ctrlKey || event.metaKey || !isTouchScreen();
}
