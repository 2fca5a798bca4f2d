// The map of the expert cache: a row for each layer, and a cell for each of its experts.

import { $, counted, number, setText } from "./dom.js";

const LEAST_WIDTH_PX = 512;
const LEAST_HEIGHT_PX = 256;
const GAP_FROM_PX = 5; // cells of this size or more stand apart

export class ExpertMap {
  #section = $("#experts");
  #canvas = $("#experts canvas");
  #before = ""; // the last reading's bits
  #drawn = "";

  /** Takes the `experts` of /status. A model without experts, or a server that withholds the map, has no layers. */
  show(experts) {
    this.#section.hidden = !(experts?.layers && experts.per_layer);
    const bits = this.#section.hidden ? "" : atob(experts.cached);
    const before = this.#before || bits;
    this.#before = bits;
    if (!bits) return;

    const colours = [".cached", ".fetched"].map(
      (key) => getComputedStyle($(key, this.#section), "::before").backgroundColor,
    );
    const picture = [bits, before, ...colours].join();
    if (picture !== this.#drawn) this.#draw(experts, bits, before, colours);
    this.#drawn = picture;
  }

  #draw({ layers, per_layer: across }, bits, before, [cachedColour, fetchedColour]) {
    const width = Math.ceil(LEAST_WIDTH_PX / across);
    const height = Math.ceil(LEAST_HEIGHT_PX / layers);
    const [paintedWidth, paintedHeight] = [width, height].map((side) => (side < GAP_FROM_PX ? side : side - 1));
    Object.assign(this.#canvas, { width: across * width, height: layers * height });
    const [cached, fetched] = [new Path2D(), new Path2D()];
    let count = 0;
    for (let expert = 0; expert < layers * across; expert++) {
      if (!isSet(bits, expert)) continue;
      const cells = isSet(before, expert) ? cached : fetched;
      cells.rect((expert % across) * width, Math.floor(expert / across) * height, paintedWidth, paintedHeight);
      count++;
    }
    const pen = this.#canvas.getContext("2d");
    pen.fillStyle = cachedColour;
    pen.fill(cached);
    pen.fillStyle = fetchedColour;
    pen.fill(fetched);
    const shape = `Each row is one of ${counted(layers, "layer")}, and each cell an expert.`;
    setText($("#map-caption"), `${number(count)} of ${counted(layers * across, "expert")} are cached. ${shape}`);
  }
}

const isSet = (bits, index) => bits.charCodeAt(index >> 3) & (128 >> (index % 8));
