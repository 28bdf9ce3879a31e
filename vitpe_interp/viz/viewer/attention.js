// The view that show.py emits. It builds on shared.js.

const LOG_RANGE = 1000;

const format = (x) => (x === 0 ? "0" : x < 1e-3 ? x.toExponential(1) : x.toPrecision(2));

// The inverse of packing.py: a function from (map, query, key) to the weight.
async function unpack(base64, nTokens, { top, perOctave }) {
  const stream = blobOf(base64).stream().pipeThrough(new DecompressionStream("deflate"));
  const reader = stream.getReader();
  const chunks = [];
  for (let chunk; !(chunk = await reader.read()).done; ) chunks.push(chunk.value);
  const buffer = await new Blob(chunks).arrayBuffer();
  const nRows = buffer.byteLength / (4 + nTokens);
  const peaks = new Float32Array(buffer, 0, nRows);
  const levels = new Uint8Array(buffer, 4 * nRows);
  return (map, query, key) => {
    const row = map * nTokens + query;
    const level = levels[row * nTokens + key];
    return level && peaks[row] * 2 ** ((level - top) / perOctave);
  };
}

// One condition: its picture, its prefix tokens and its small maps.
class Panel {
  constructor(viewer, condition) {
    Object.assign(this, condition, { viewer, unpacked: {} });
    [this.rows, this.columns] = condition.grid;
    this.nTokens = this.prefix.length + this.rows * this.columns;
    this.root = viewer.find("template").content.firstElementChild.cloneNode(true);
    this.find("h3").textContent = this.name;

    for (const head of viewer.maps) {
      const button = make("button", { value: head });
      button.append(make("canvas"), typeof head === "number" ? `head ${head}` : head);
      this.find(".heads").append(button);
    }
    this.prefix.forEach((name, token) => {
      const button = make("button");
      button.append(make("canvas"), name, make("output", { ariaHidden: "true" }));
      this.follow(button, () => token);
      this.find(".prefix").append(button);
    });
    const stage = this.find(".stage");
    this.follow(stage, (event) => {
      const [row, column] = cellUnder(event, stage, this.grid);
      return this.prefix.length + row * this.columns + column;
    });
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  follow(element, tokenOf) {
    const spot = (event) => ({ panel: this, token: tokenOf(event) });
    element.onpointermove = (event) => this.viewer.point(spot(event));
    element.onpointerleave = () => this.viewer.leave();
    element.onclick = (event) => this.viewer.pin(spot(event));
  }

  step(event) {
    event.preventDefault();
    const cell = this.cell(this.match(this.viewer.state.chosen));
    const [down, right] = ARROWS[event.key];
    const token = cell
      ? this.tokenAt((cell[0] + down + 0.5) / this.rows, (cell[1] + right + 0.5) / this.columns)
      : this.tokenAt(0.5, 0.5);
    this.viewer.choose({ panel: this, token }, true);
  }

  // y and x are fractions of the picture.
  tokenAt(y, x) {
    const row = clamp(Math.floor(y * this.rows), 0, this.rows - 1);
    const column = clamp(Math.floor(x * this.columns), 0, this.columns - 1);
    return this.prefix.length + row * this.columns + column;
  }

  cell(token) {
    const patch = token - this.prefix.length;
    return patch < 0 ? null : [Math.floor(patch / this.columns), patch % this.columns];
  }

  origin(token) {
    return this.prefix.length + this.origins[token - this.prefix.length];
  }

  // This panel's token for a spot in any panel, or -1 if it has none.
  match(spot) {
    if (!spot) return -1;
    const { panel, token } = spot;
    if (panel === this) return token;
    if (!panel.cell(token)) return this.prefix.indexOf(panel.prefix[token]);
    const byContent = this.viewer.state.link === "content";
    const [row, column] = panel.cell(byContent ? panel.origin(token) : token);
    const here = this.tokenAt((row + 0.5) / panel.rows, (column + 0.5) / panel.columns);
    const nPrefix = this.prefix.length;
    return byContent ? nPrefix + this.origins.indexOf(here - nPrefix) : here;
  }

  describe(token) {
    const name = this.prefix[token];
    if (name) return name.startsWith("register") ? name : `the ${name} token`;
    const place = (t) => `(${this.cell(t).join(", ")})`;
    const moved = this.origin(token) !== token;
    return `patch ${place(token)}` + (moved ? ` [content of ${place(this.origin(token))}]` : "");
  }

  load(layer) {
    return (this.unpacked[layer] ??= unpack(this.weights[layer], this.nTokens, this.viewer.data.levels));
  }

  // For each of the viewer's maps, the weight between the chosen token and every token.
  read(weight) {
    const { state, data } = this.viewer;
    const token = this.match(state.chosen);
    const line = (map) =>
      Float32Array.from({ length: this.nTokens }, (_, other) => {
        if (token < 0) return 0;
        return state.direction === "from" ? weight(map, token, other) : weight(map, other, token);
      });
    const heads = data.heads.map((_, map) => line(map));
    const lines = Object.fromEntries(data.heads.map((head, map) => [head, heads[map]]));
    lines.mean = heads[0].map((_, i) => heads.reduce((sum, head) => sum + head[i], 0) / heads.length);
    if (data.rolled.includes(state.layer)) lines.rollout = line(heads.length);
    return lines;
  }

  patches(line) {
    return line.subarray(this.prefix.length);
  }

  draw(lines, top) {
    const { viewer } = this;
    const line = lines[viewer.state.head];
    const [chosen, pointed] = [viewer.state.chosen, viewer.state.pointed].map((s) => this.match(s));
    viewer.paint(this.find(".heat"), this.patches(line), this.columns, top);
    for (const button of this.find(".heads").children) {
      button.hidden = !(button.value in lines);
      if (button.hidden) continue;
      const values = this.patches(lines[button.value]);
      viewer.paint(button.firstChild, values, this.columns, largest(values));
      button.title = `Largest weight on a patch: ${format(largest(values))}`;
    }
    [...this.find(".prefix").children].forEach((button, token) => {
      viewer.paint(button.firstChild, [line[token]], 1, top);
      button.lastChild.textContent = chosen < 0 ? "" : format(line[token]);
      button.setAttribute("aria-pressed", token === chosen);
    });
    placeMark(this.find(".chosen"), this.cell(chosen), this.grid);
    placeMark(this.find(".probe"), this.cell(pointed), this.grid);
    this.report(line, chosen, pointed === chosen && !viewer.state.pinned ? -1 : pointed);
  }

  report(line, chosen, pointed) {
    const [subject, value] = this.find(".readout").children;
    if (chosen < 0) {
      [subject.textContent, value.textContent] = ["This model has no such token", ""];
      return;
    }
    const outward = this.viewer.state.direction === "from";
    const name = this.describe(chosen);
    const other = pointed < 0 ? line.indexOf(largest(line)) : pointed;
    const lead = pointed < 0 ? "Most: " : "";
    subject.textContent = outward ? `Where ${name} looks` : `What looks at ${name}`;
    value.textContent = `${lead}${format(line[other])} ${outward ? "on" : "from"} ${this.describe(other)}`;
  }
}

class Viewer extends View {
  start() {
    const { data } = this;
    this.maps = [...data.heads, "mean", "rollout"];
    this.panels = data.conditions.map((condition) => new Panel(this, condition));
    this.find(".panels").append(...this.panels.map((panel) => panel.root));
    this.find("[data-choose=layer]").append(
      ...data.layers.map((layer) => make("button", { value: layer, textContent: layer })),
    );
    const permuted = this.panels.some((panel) => panel.origins.some((origin, i) => origin !== i));
    this.find(".link").hidden = !permuted || this.panels.length < 2;
    const scale = new ImageData(new Uint8ClampedArray(data.colours.flat()), data.colours.length);
    this.find(".legend canvas").getContext("2d").putImageData(scale, 0, 0);

    const { layer, head, token } = data.start;
    this.state = { layer, head, direction: "from", scale: "linear", link: "position" };
    const pictures = this.panels.map((panel) => drawPicture(panel.find(".picture"), panel.picture));
    this.pictures = Promise.all(pictures);
    this.choose({ panel: this.panels[0], token }, false);
  }

  press(event) {
    const { layer, head, chosen } = this.state;
    if (event.key in ARROWS) {
      return (this.panels.find((panel) => panel.root.contains(event.target)) ?? chosen.panel).step(event);
    }
    const next = (all, now) => all.at((all.indexOf(now) + (event.shiftKey ? -1 : 1)) % all.length);
    const maps = this.data.rolled.includes(layer) ? this.maps : this.maps.slice(0, -1);
    const change = {
      l: { layer: next(this.data.layers, layer) },
      h: { head: next(maps, head) },
      escape: { pinned: false },
    }[event.key.toLowerCase()];
    if (change) this.update(change);
  }

  point(spot) {
    const { pointed, pinned } = this.state;
    if (pointed?.panel === spot.panel && pointed.token === spot.token) return;
    this.update(pinned ? { pointed: spot } : { pointed: spot, chosen: spot });
  }

  pin(spot) {
    const again = this.state.pinned && spot.panel.match(this.state.chosen) === spot.token;
    this.choose(spot, !again);
  }

  // Pointing is a preview: the view returns to the resting spot when the pointer leaves.
  choose(spot, pinned) {
    this.update({ chosen: spot, resting: spot, pinned, pointed: null });
  }

  leave() {
    this.update({ chosen: this.state.resting, pointed: null });
  }

  async update(change) {
    const state = (this.state = { ...this.state, ...change });
    if (state.head === "rollout" && !this.data.rolled.includes(state.layer)) state.head = "mean";
    this.setAttribute("aria-busy", true);
    const weights = await Promise.all(this.panels.map((panel) => panel.load(state.layer)));
    await this.pictures;
    if (state !== this.state) return; // a later update draws instead
    this.draw(this.panels.map((panel, i) => panel.read(weights[i])));
    this.setAttribute("aria-busy", false);
  }

  // All panels share one scale. It ends at the largest weight on a patch, since a prefix token
  // often takes so much that the picture would be dark.
  draw(lines) {
    const { state, panels } = this;
    const top = largest(panels.map((panel, i) => largest(panel.patches(lines[i][state.head]))));
    panels.forEach((panel, i) => panel.draw(lines[i], top));
    [...this.find(".ticks").children].forEach((tick, i) => {
      const log = state.scale === "log";
      tick.textContent = format(log ? top * LOG_RANGE ** (i / 2 - 1) : (top * i) / 2);
    });
    this.showChoices();
    this.find(".viewer").classList.toggle("pinned", state.pinned);
  }

  paint(canvas, values, width, top) {
    const heights = Array.from(values, (value) => {
      const share = value && value / top;
      return this.state.scale === "log" ? 1 + Math.log(share) / Math.log(LOG_RANGE) : share;
    });
    paint(canvas, heights, width, this.data.colours);
  }
}
