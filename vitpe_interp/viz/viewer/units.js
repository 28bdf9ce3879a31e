// The browser that units.py emits. It builds on shared.js.

// The columns that are shown and can be sorted by: a label, and what it means.
const COLUMNS = {
  pos_written: ["Position written", "The variance over cells of the mean vector that the unit writes"],
  pos_share: ["Share from position", "The share of its variance within an image that the cell explains"],
  row_selectivity: ["Row selectivity", "Its map's largest row mean over the overall mean"],
  column_selectivity: ["Column selectivity", "Its map's largest column mean over the overall mean"],
  total_written: ["Total written", "The mean squared length of the vector that it writes"],
  firing: ["Firing", "The share of patches on which it is above zero"],
  q_value: ["q-value", "The lowest false discovery rate at which it counts as positional"],
};
const MAPS = { permuted: "Patches shuffled", intact: "Photos as they are" };

function format(x) {
  if (x === null) return "–";
  const size = Math.abs(x);
  if (size >= 1e6 || (size && size < 1e-3)) return x.toExponential(2);
  return size >= 100 || !size ? x.toFixed(0) : x.toPrecision(3);
}

const range = (values) => [Math.min, Math.max].map((most) => values.reduce((a, b) => most(a, b)));

function fromHalf(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, (bits & 1023) / 1024];
  return (bits >> 15 ? -1 : 1) * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}

// Colours, and the function that says where among them a value lies.
class Scale {
  constructor(colours, [low, high]) {
    Object.assign(this, { colours, low, high });
  }

  paint(canvas, values, width) {
    const heights = Array.from(values, (value) => (value - this.low) / (this.high - this.low || 1));
    paint(canvas, heights, width, this.colours);
  }

  // The part of the scale between two values.
  showLegend(legend, from = this.low, to = this.high) {
    const at = (share) => from + share * (to - from);
    this.paint(legend.querySelector("canvas"), Array.from({ length: 256 }, (_, i) => at(i / 255)), 256);
    legend.querySelectorAll(".ticks span").forEach((tick, i) => (tick.textContent = format(at(i / 2))));
  }
}

class Viewer extends View {
  start() {
    const { units, kinds, caption } = this.data;
    this.find(".caption").textContent = caption;
    const count = (kind) => units.filter((unit) => kind === "all" || unit.kind === kind).length;
    for (const kind of ["all", ...kinds].filter(count)) {
      this.find("[data-choose=kind]").append(make("button", { value: kind, textContent: `${kind} (${count(kind)})` }));
    }
    const layers = [...new Set(units.map((unit) => unit.layer))].sort((a, b) => a - b);
    this.find("[name=layer]").append(...layers.map((layer) => new Option(layer)));
    this.find("[name=layer]").parentNode.hidden = layers.length < 2;
    const sorts = Object.entries(COLUMNS).map(([key, [label]]) => new Option(label, key));
    this.find("[name=sort]").append(new Option("The order given", ""), ...sorts, new Option("Layer and number", "unit"));
    for (const field of this.shadowRoot.querySelectorAll("[name]")) {
      field.oninput = () => this.update({ [field.name]: field.value.trim() });
    }
    for (const unit of units) {
      for (const key in MAPS) unit[key] = new Float32Array(bytesOf(unit[key]).buffer);
      unit.card = this.card(unit);
    }
    this.state = { kind: "all", layer: "", number: "", sort: "" };
    this.update({});
  }

  card(unit) {
    const card = make("button", { title: this.nameOf(unit), onclick: () => this.update({ unit }) });
    const name = unit.layer === null ? `#${unit.unit}` : `L${unit.layer} #${unit.unit}`;
    card.append(make("canvas"), make("span", { textContent: name }), make("span"));
    new Scale(this.data.mapColours, range(unit.permuted)).paint(card.firstChild, unit.permuted, this.data.grid[1]);
    return card;
  }

  nameOf({ layer, unit }) {
    return `${this.data.noun} ${unit}` + (layer === null ? "" : ` of layer ${layer}`);
  }

  // The units that pass the filters, sorted.
  listed() {
    const { kind, layer, number, sort } = this.state;
    const passes = (unit) =>
      (kind === "all" || unit.kind === kind) &&
      (!layer || String(unit.layer) === layer) &&
      String(unit.unit).startsWith(number);
    const order = {
      "": () => 0,
      unit: (a, b) => a.layer - b.layer || a.unit - b.unit,
      q_value: (a, b) => a.q_value - b.q_value,
    }[sort];
    return this.data.units.filter(passes).sort(order ?? ((a, b) => (b[sort] ?? -1) - (a[sort] ?? -1)));
  }

  press(event) {
    if (!(event.key in ARROWS && this.state.unit)) return;
    event.preventDefault();
    const [listed, [down, right]] = [this.listed(), ARROWS[event.key]];
    const inLine = listed.filter((unit) => unit.card.offsetTop === listed[0].card.offsetTop).length;
    const unit = listed[listed.indexOf(this.state.unit) + down * inLine + right];
    if (!unit) return;
    this.update({ unit });
    unit.card.focus();
  }

  async update(change) {
    const state = (this.state = { ...this.state, ...change });
    const [listed, gallery] = [this.listed(), this.find(".gallery")];
    if (!change.unit) {
      state.unit = listed[0];
      gallery.replaceChildren(...listed.map((unit) => unit.card));
      gallery.scrollTop = 0;
    }
    for (const unit of listed) {
      unit.card.setAttribute("aria-pressed", unit === state.unit);
      unit.card.tabIndex = unit === state.unit ? 0 : -1;
      unit.card.lastChild.textContent = state.sort in COLUMNS ? format(unit[state.sort]) : unit.label;
    }
    this.showChoices();
    gallery.hidden = this.find(".detail").hidden = !state.unit;
    this.find(".empty").hidden = !!state.unit;
    this.setAttribute("aria-busy", true);
    if (state.unit) await this.showUnit(state.unit, state);
    if (state === this.state) this.setAttribute("aria-busy", false);
  }

  async showUnit(unit, state) {
    const { mapColours, photoColours, photos } = this.data;
    const maps = Object.entries(MAPS).map(([key, name]) => {
      const scale = new Scale(mapColours, range(unit[key]));
      const sizes = unit[key].map(Math.abs);
      const figure = this.figure(name, unit[key], sizes.indexOf(largest(sizes)), scale);
      scale.showLegend(figure.querySelector(".legend"));
      return figure;
    });
    const shown = unit.photos.map(({ values, peak }) =>
      Array.from(new Uint16Array(bytesOf(values).buffer), (bits) => peak * fromHalf(bits)),
    );
    const top = unit.photos[0]?.peak ?? 0;
    const scale = new Scale(photoColours, [-top, top]);
    const figures = unit.photos.map(({ photo, strongest }, i) => this.figure(photos[photo].name, shown[i], strongest, scale));
    await Promise.all(figures.map((figure, i) => drawPicture(figure.querySelector(".picture"), photos[unit.photos[i].photo].picture)));
    if (state !== this.state) return; // a later update draws instead

    this.find("h3").textContent = `${this.nameOf(unit)}: ${unit.label === "none" ? "no position found" : unit.label}`;
    this.find("dl").replaceChildren(
      ...Object.entries(COLUMNS).map(([key, [label, meaning]]) => {
        const entry = make("div", { title: meaning });
        entry.append(make("dt", { textContent: label }), make("dd", { textContent: format(unit[key]) }));
        return entry;
      }),
    );
    this.find(".maps").replaceChildren(this.find(".maps h4"), ...maps);
    this.find(".photos").replaceChildren(...(top ? figures : ["It fires on no photo."]));
    this.find(".strongest .toolbar").hidden = !top;
    scale.showLegend(this.find(".strongest .toolbar .legend"), ...range([0, ...shown.flat()]));
  }

  // `values` over the grid, with a line that reads the cell under the pointer, or else `strongest`.
  figure(name, values, strongest, scale) {
    const { grid } = this.data;
    const figure = this.find("template").content.firstElementChild.cloneNode(true);
    const [stage, mark, line] = [".stage", ".probe", ".value"].map((part) => figure.querySelector(part));
    Object.assign(figure.querySelector(".name"), { textContent: name, title: name });
    scale.paint(figure.querySelector(".heat"), values, grid[1]);
    const read = (pointed) => {
      const [row, column] = pointed ?? [Math.floor(strongest / grid[1]), strongest % grid[1]];
      line.textContent = `${pointed ? "" : "Strongest: "}${format(values[row * grid[1] + column])} at (${row}, ${column})`;
      placeMark(mark, pointed, grid);
    };
    stage.onpointermove = (event) => read(cellUnder(event, stage, grid));
    stage.onpointerleave = () => read();
    read();
    return figure;
  }
}
