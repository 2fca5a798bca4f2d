// Images that the user attaches.

import { element, iconButton } from "./dom.js";

const SERVER_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const LARGE_BYTES = 2 << 20;
const LONGEST_SIDE = 2560;
const JPEG_QUALITY = 0.9;

/**
 * A file as `{name, url}`. Each request resends all of a chat's images, and a body has a limit, so a large file becomes
 * a smaller JPEG. So does one of a type that only the browser can read.
 */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`“${file.name}” cannot be read as an image. Attach a PNG, JPEG, WebP or GIF file.`);
  });
  const url = SERVER_TYPES.includes(file.type) && file.size <= LARGE_BYTES ? await dataUrl(file) : reduced(bitmap);
  bitmap.close();
  return { name: file.name, url };
}

export function thumbnail({ name, url }, onRemove) {
  const remove = onRemove && iconButton("close", `Remove ${name}`, onRemove);
  return element("li", {}, element("img", { src: url, alt: name, title: name }), remove);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function reduced(bitmap) {
  const scale = Math.min(LONGEST_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(Math.round(side * scale), 1));
  const canvas = element("canvas", { width, height });
  const pen = canvas.getContext("2d");
  pen.fillStyle = "white"; // JPEG has no transparency
  pen.fillRect(0, 0, width, height);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}
