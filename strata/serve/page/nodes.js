// Elements from the nodes of markdown_worker.py. This is all that a reply can put on the page: the tags and attributes
// listed here, none of which runs or loads anything, and links that the user may choose to open.

import { copyButton, element } from "./dom.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const words = (text) => new Set(text.split(/\s+/));

const HTML_TAGS = words(
  "p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr br em strong s code pre span table thead tbody tr th td",
);
const MATH_TAGS = words(`math mrow mi mn mo ms mtext mspace mfrac msqrt mroot msub msup msubsup munder mover munderover
  mtable mtr mtd mstyle mpadded mphantom menclose`);
const ATTRIBUTES = words(`class start display displaystyle scriptlevel mathvariant accent stretchy fence form
  movablelimits linethickness minsize maxsize lspace rspace width columnalign notation`);
const LINK = /^(https?:\/\/|mailto:)/i;

export function build(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...children] = node;
  const made = tag === "a" ? link(attributes.href) : allowed(tag, attributes);
  for (const child of children) made.append(build(child));
  if (tag === "pre") return codeBlock(made, attributes["data-language"]);
  if (tag === "table") return element("div", { class: "table", tabindex: 0 }, made);
  return made;
}

function allowed(tag, attributes) {
  const made = MATH_TAGS.has(tag) ? document.createElementNS(MATHML, tag) : element(HTML_TAGS.has(tag) ? tag : "span");
  for (const [name, value] of Object.entries(attributes)) if (ATTRIBUTES.has(name)) made.setAttribute(name, value);
  if (/^(p|h\d|ul|ol)$/.test(tag)) made.dir = "auto";
  return made;
}

/** The tooltip has the address, since the text may claim another. */
function link(href) {
  if (!LINK.test(href)) return element("span", { title: href });
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function codeBlock(pre, language) {
  const code = pre.textContent;
  const header = element(
    "header",
    {},
    element("span", {}, language),
    copyButton("Copy the code", () => code),
  );
  pre.tabIndex = 0; // so that the keyboard can scroll it
  return element("div", { class: "code" }, header, pre);
}
