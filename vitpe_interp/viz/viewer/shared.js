// What every view shares. element.py puts it before the view's own script.
// Text from users is only ever set as textContent.
"use strict";

const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}

const blobOf = (base64) => new Blob([bytesOf(base64)]);

// One pixel for each of `heights`, which say where on the scale of `colours` it lies, from 0 to 1.
function paint(canvas, heights, width, colours) {
  const image = new ImageData(width, heights.length / width);
  heights.forEach((height, i) => {
    image.data.set(colours[Math.round(clamp(height, 0, 1) * (colours.length - 1))], 4 * i);
  });
  Object.assign(canvas, { width, height: image.height }).getContext("2d").putImageData(image, 0, 0);
}

async function drawPicture(canvas, base64) {
  const image = await createImageBitmap(blobOf(base64));
  Object.assign(canvas, { width: image.width, height: image.height });
  canvas.getContext("2d").drawImage(image, 0, 0);
  if (image.width >= 64) canvas.style.imageRendering = "auto";
}

// The [row, column] under the pointer, in an element that shows a whole grid.
function cellUnder({ clientX, clientY }, element, [rows, columns]) {
  const { left, top, width, height } = element.getBoundingClientRect();
  const along = (fraction, count) => clamp(Math.floor(fraction * count), 0, count - 1);
  return [along((clientY - top) / height, rows), along((clientX - left) / width, columns)];
}

// Lay `mark` over a cell of its parent's grid, or hide it if there is no cell.
function placeMark(mark, cell, [rows, columns]) {
  mark.hidden = !cell;
  if (!cell) return;
  const [height, width] = [100 / rows, 100 / columns];
  mark.style.cssText = `top:${cell[0] * height}%;left:${cell[1] * width}%;height:${height}%;width:${width}%`;
}

// A view defines start(), update(change) and press(event).
class View extends HTMLElement {
  connectedCallback() {
    if (this.shadowRoot) return; // notebooks detach outputs and attach them again
    this.data = JSON.parse(this.dataset.view);
    this.attachShadow({ mode: "open" }).innerHTML = this.data.markup;
    this.start();
    for (const [button, name, value] of this.choices()) {
      button.onclick = () => this.update({ [name]: value });
    }
    const slider = this.find(".overlay input");
    slider.oninput = () => this.find(".viewer").style.setProperty("--overlay", slider.value);
    slider.oninput();
    this.shareKeys();
  }

  find(selector) {
    return this.shadowRoot.querySelector(selector);
  }

  // Each button of a data-choose group sets the state of that name to its value.
  *choices() {
    for (const button of this.shadowRoot.querySelectorAll("[data-choose] button")) {
      const value = isNaN(button.value) ? button.value : Number(button.value);
      yield [button, button.parentNode.dataset.choose, value];
    }
  }

  showChoices() {
    for (const [button, name, value] of this.choices()) {
      button.setAttribute("aria-pressed", this.state[name] === value);
    }
  }

  // Plain keys stay in the view, since a notebook would take "d d" as an order to delete the cell.
  // Saving and running still reach the notebook.
  shareKeys() {
    const isOurs = (e) => !(e.ctrlKey || e.metaKey || e.altKey || (e.shiftKey && e.key === "Enter"));
    // JupyterLab may hear a key before the view does, and then goes by this attribute.
    const claim = (event) => this.toggleAttribute("data-lm-suppress-shortcuts", isOurs(event));
    this.addEventListener("focusin", () => window.addEventListener("keydown", claim, true));
    this.addEventListener("focusout", () => window.removeEventListener("keydown", claim, true));
    this.shadowRoot.addEventListener("keydown", (event) => {
      if (!isOurs(event)) return;
      event.stopPropagation();
      if (!event.target.matches("input, select")) this.press(event);
    });
  }
}
