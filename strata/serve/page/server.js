// What the page knows of the server, which it asks every second while it is in view.

import { sleep } from "./dom.js";

const POLL_MS = 1000;
const PATIENCE_MS = 15_000;

export class Server {
  #api;
  state = "connecting"; // or "ready", "loading", "locked" or "unreachable"
  problem = ""; // why it is unreachable
  props = null;
  status = null; // null unless it answers

  constructor(api) {
    this.#api = api;
  }

  get context() {
    return this.props?.default_generation_settings.n_ctx ?? 0;
  }

  get sees() {
    return Boolean(this.props?.modalities.vision);
  }

  /** Calls `onReading` after each attempt, with whether the state or the props may have changed. */
  async watch(onReading) {
    for (; ; await sleep(POLL_MS)) {
      if (document.hidden && this.state !== "connecting") continue;
      const { state, props } = this;
      await this.#read();
      onReading(state !== this.state || props !== this.props);
    }
  }

  /** Takes the props that a call with a new key has fetched. */
  unlock(props) {
    this.props = props;
    this.state = "connecting";
  }

  async #read() {
    const get = (path) => this.#api.json(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const { props } = this;
    try {
      const status = await get("status");
      // A server that was restarted may have another model.
      if (status.started !== this.status?.started) this.props = await get("props");
      this.status = status;
      this.state = status.loaded ? "ready" : "loading";
    } catch (error) {
      if (props !== this.props) return; // a key was entered meanwhile
      this.status = null;
      this.state = error.status === 401 ? "locked" : "unreachable";
      this.problem = error.message;
    }
  }
}
