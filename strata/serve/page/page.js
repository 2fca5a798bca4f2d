// Starts the page: makes its parts, and connects them.

import { Api } from "./api.js";
import { exportChats, offerBackups } from "./backup.js";
import { Chat } from "./chat.js";
import { $, setIcon, setText } from "./dom.js";
import { KeyDialog } from "./key.js";
import { ChatList } from "./list.js";
import { Meters } from "./meters.js";
import { Notices } from "./notices.js";
import { Side } from "./panels.js";
import { Server } from "./server.js";
import { Settings } from "./settings.js";
import { Store } from "./store.js";

const all = (selector) => document.querySelectorAll(selector);

for (const button of all("[data-icon]")) setIcon(button, button.dataset.icon);

const notices = new Notices();
const store = await Store.open(showStorageProblem);
const settings = new Settings(store);
await settings.load();

const api = new Api(() => settings.get("key"));
const server = new Server(api);
const meters = new Meters();
const left = new Side("left", ["chats"], "52rem", settings);
const right = new Side("right", ["activity", "settings"], "74rem", settings);
const keyDialog = new KeyDialog(api, (key, props) => {
  server.unlock(props);
  settings.set("key", key);
  showServer();
});
const chat = new Chat({ store, api, settings, server, notices, mayAsk });
await chat.open();
await new ChatList(store).load();
offerBackups(store, notices);

for (const button of all("[data-new-chat]")) {
  button.addEventListener("click", () => {
    left.uncover();
    chat.startNew();
  });
}
for (const button of all(".card [data-close]"))
  button.addEventListener("click", () => button.closest("dialog").close());
$("#list").addEventListener("click", ({ target }) => target.matches("a") && left.uncover());
$("#import-file").addEventListener("change", () => left.uncover());
$("#skip").addEventListener("click", () => $("#prompt").focus());
$("#forget-key").addEventListener("click", () => settings.set("key", ""));
addEventListener("beforeunload", (event) => store.problem && store.hasUnsaved && event.preventDefault());

server.watch((changed) => {
  if (changed) showServer();
  meters.show(server.status);
});

/** Whether a request can be sent. If not, this shows the user what is missing. */
function mayAsk() {
  const invalid = settings.invalidField();
  if (server.state === "locked") {
    keyDialog.open();
  } else if (invalid) {
    right.open("settings");
    invalid.closest("details")?.setAttribute("open", "");
    invalid.focus();
  }
  return server.state !== "locked" && !invalid;
}

function showServer() {
  const { state, props } = server;
  notices.clear("server");
  if (state === "loading") notices.show("server", "The model is loading. A message that you send now waits for it.");
  if (state === "unreachable") notices.show("server", `${server.problem} This page reconnects by itself.`);
  if (state === "locked") {
    notices.show("server", "This server needs its API key.", { "Enter the key": () => keyDialog.open() });
    keyDialog.open();
  } else {
    keyDialog.close(); // another tab may have entered the key
  }
  $("#forget-key").hidden = !settings.get("key");
  if (props) {
    setText($("#model"), `${props.model_alias} on ${props.device}`);
    settings.showDefaults(props.default_generation_settings.params);
  }
  chat.show();
}

function showStorageProblem(error) {
  if (!error) return notices.clear("storage");
  const causes = {
    QuotaExceededError: "This browser’s storage is full. Delete old chats to make room.",
    VersionError: "The chats in this browser were stored by a newer Strata, and are left as they are.",
  };
  const cause = causes[error.name] ?? `This browser does not let the page store anything (${error.name}).`;
  const actions = { "Export the chats": () => exportChats(store), "Try again": () => store.flush() };
  notices.show("storage", `${cause} What is new is kept only while this tab is open.`, actions);
}
