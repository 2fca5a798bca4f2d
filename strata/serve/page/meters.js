// The live figures. The server gives totals, so each is the difference between two readings.

import { $, number, percent, setText } from "./dom.js";
import { ExpertMap } from "./experts.js";

const WINDOW_MS = 3500;
const NONE = "–";

export class Meters {
  #readings = []; // those within the window, oldest first
  #map = new ExpertMap();
  #drafts = NONE;

  /** Takes a reading of /status, or null if there is none. */
  show(status) {
    if (!status || status.started !== this.#readings.at(-1)?.started) {
      this.#readings = [];
      this.#drafts = NONE;
    }
    const figures = status ? this.#figures({ ...status, time: performance.now() }) : {};
    for (const id of ["speed", "running", "waiting", "memory", "drafts", "hits"])
      setText($(`#${id}`), figures[id] ?? NONE);
    this.#map.show(status?.experts);
  }

  #figures(now) {
    const last = this.#readings.at(-1) ?? now;
    const recent = this.#readings.filter(({ time }) => now.time - time < WINDOW_MS);
    // Around a pause only the last second counts, so that the speed does not creep up and down.
    this.#readings = [...(last.running && now.running && recent.length ? recent : [last]), now];
    const [first] = this.#readings;

    if (answersOf(now) > answersOf(last)) {
      this.#drafts = share(now.draft_n_accepted - last.draft_n_accepted, now.draft_n - last.draft_n);
    }
    const speed = (1000 * (now.predicted_n - first.predicted_n)) / (now.time - first.time || 1);
    const hits = now.experts.hits - first.experts.hits;
    const misses = now.experts.misses - first.experts.misses;
    return {
      speed: `${number(speed, speed && speed < 100 ? 1 : 0)} tokens/s`,
      running: number(now.running),
      waiting: number(now.waiting),
      memory: share(now.pages - now.free_pages, now.pages),
      drafts: this.#drafts,
      hits: share(hits, hits + misses),
    };
  }
}

const share = (part, whole) => (whole ? percent(part / whole) : NONE);
const answersOf = ({ answers }) => Object.values(answers).reduce((sum, count) => sum + count, 0);
