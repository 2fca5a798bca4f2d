// All chats as one JSON file: {format, version, chats, messages, images}, with the store's records. It has no settings,
// so no API key.

import { $, counted, element } from "./dom.js";
import { CHAT_TABLES, VERSION } from "./store.js";

const FORMAT = "strata-chats";

export function offerBackups(store, notices) {
  const picker = $("#import-file");
  const tell = (text) => notices.show("import", text, { Dismiss: () => notices.clear("import") });
  $("#export").addEventListener("click", () => exportChats(store));
  $("#import").addEventListener("click", () => picker.click());
  picker.addEventListener("change", async () => {
    const [file] = picker.files;
    picker.value = "";
    await importChats(store, await file.text()).then(
      ({ chats, messages }) =>
        tell(`Imported ${counted(chats.length, "chat")} and ${counted(messages.length, "message")}.`),
      (error) => tell(`“${file.name}” ${error.message} Nothing was imported.`),
    );
  });
}

export async function exportChats(store) {
  const backup = { format: FORMAT, version: VERSION };
  for (const table of CHAT_TABLES) backup[table] = await store.read(table);
  const href = URL.createObjectURL(new Blob([JSON.stringify(backup)], { type: "application/json" }));
  element("a", { href, download: `${FORMAT}-${new Date().toISOString().slice(0, 10)}.json` }).click();
  URL.revokeObjectURL(href);
}

/** Adds the records that the store lacks, and returns them. Nothing that the user wrote is replaced. */
async function importChats(store, text) {
  const backup = parse(text);
  const added = {};
  for (const table of CHAT_TABLES) {
    const present = new Set((await store.read(table)).map(({ id }) => id));
    added[table] = backup[table].filter(({ id }) => !present.has(id));
  }
  // A chat that is still unsent here may have gone on elsewhere. Without a leaf it would show none of its messages.
  const begun = new Map(backup.chats.filter(({ leaf }) => leaf).map((chat) => [chat.id, chat]));
  for (const { id, leaf, title, draft } of await store.read("chats")) {
    if (!leaf && begun.has(id)) added.chats.push({ ...begun.get(id), ...(title && { title }), draft });
  }
  await store.save(added);
  return added;
}

function parse(text) {
  let backup;
  try {
    backup = JSON.parse(text);
  } catch {
    throw new Error("is not JSON, or is cut short.");
  }
  if (backup?.format !== FORMAT) throw new Error("is not an export of Strata’s chats.");
  if (backup.version !== VERSION)
    throw new Error(`has version ${backup.version}, and this page reads version ${VERSION}.`);
  const isWhole = CHAT_TABLES.every((table) => Array.isArray(backup[table]) && backup[table].every(IS_VALID[table]));
  if (!isWhole || !isTree(backup.messages)) throw new Error("is damaged.");
  return backup;
}

const areTexts = (...values) => values.every((value) => typeof value === "string");

const IS_VALID = {
  chats: (chat) =>
    areTexts(chat?.id, chat.title, chat.draft?.text) && Array.isArray(chat.draft.images) && chat.updated >= 0,
  messages: (message) =>
    areTexts(message?.id, message.chat, message.content) &&
    Array.isArray(message.images) &&
    (message.role === "user" || (message.role === "assistant" && areTexts(message.reasoning))),
  images: (image) => areTexts(image?.id, image.chat, image.name, image.url) && image.url.startsWith("data:image/"),
};

/** Whether each message can be reached from a first one. A loop of parents would never end. */
function isTree(messages) {
  const children = Map.groupBy(messages, (message) => message.parent);
  const ids = new Set(messages.map(({ id }) => id));
  const reached = messages.filter(({ parent }) => !ids.has(parent));
  if (ids.size < messages.length) return false;
  for (const message of reached) reached.push(...(children.get(message.id) ?? []));
  return reached.length === messages.length;
}
