// Canvas renderers for the foraging map and the cart-pole.

import { h } from "./dom.js";

// Reason for an action -> [colour, label].
export const REASON_STYLES = {
  own: ["#0072B2", "on its own"],
  exploring: ["#8fc7ea", "exploring"],
  watching: ["#CC79A7", "watching"],
  copied: ["#E69F00", "copying"],
};
const OUTLINE_COLOUR = "#7d8896";

export function createReasonLegend(...extraEntries) {
  const createSwatch = (colour) => Object.assign(h("i"), { style: `background: ${colour}` });
  return h(".legend-key", [...extraEntries, ...Object.values(REASON_STYLES)].map(([colour, label]) => h("span", createSwatch(colour), label)));
}

function drawCircle(context, x, y, radius, colour) {
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.fillStyle = colour;
  context.fill();
}

function drawEye(context, x, y, radius) {
  context.beginPath();
  context.ellipse(x, y, radius, radius * 0.6, 0, 0, 2 * Math.PI);
  context.fillStyle = "#fff";
  context.fill();
  drawCircle(context, x, y, radius * 0.42, "#222");
}

/** Cells are [row, column]. `seed` selects the target, modulo the number of targets. */
export function parseMap(rows, seed = 0) {
  const tiles = rows.flatMap((row, r) => [...row].map((symbol, c) => ({ symbol, cell: [r, c] })));
  const targets = tiles.filter(({ symbol }) => /\d/.test(symbol)).sort((a, b) => a.symbol - b.symbol);
  const [height, width] = [rows.length, rows[0].length];
  const span = [Math.max(width - 1, 1), Math.max(height - 1, 1)];
  return {
    rows,
    height,
    width,
    start: tiles.find(({ symbol }) => symbol === "S").cell,
    target: targets[seed % targets.length].cell,
    toCell: ([x, y]) => [Math.round(((y + 1) * span[1]) / 2), Math.round(((x + 1) * span[0]) / 2)],
    toObservation: ([r, c]) => [(2 * c) / span[0] - 1, (2 * r) / span[1] - 1],
  };
}

/** `draw` takes trajectories: lists of { cell, colour } that end at the current position. */
export function createMapRenderer(map) {
  const cellSize = 880 / Math.max(map.width, map.height);
  const element = h("canvas.environment", { width: cellSize * map.width, height: cellSize * map.height, role: "img", ariaLabel: "The foraging map" });
  const context = element.getContext("2d");
  const getCellCentre = ([r, c]) => [(c + 0.5) * cellSize, (r + 0.5) * cellSize];

  function drawBackground() {
    context.clearRect(0, 0, element.width, element.height);
    map.rows.forEach((row, r) =>
      [...row].forEach((symbol, c) => {
        context.beginPath();
        context.roundRect((c + 0.04) * cellSize, (r + 0.04) * cellSize, cellSize * 0.92, cellSize * 0.92, cellSize * 0.14);
        context.fillStyle = symbol === "#" ? OUTLINE_COLOUR : symbol === "S" ? "#8884" : "#8881";
        context.fill();
      }),
    );
    const [x, y] = getCellCentre(map.target);
    context.beginPath();
    for (let i = 0; i < 10; i++) {
      const [radius, angle] = [cellSize * (i % 2 ? 0.18 : 0.4), (i * Math.PI) / 5];
      context.lineTo(x + radius * Math.sin(angle), y - radius * Math.cos(angle));
    }
    context.fillStyle = "#009E73";
    context.fill();
  }

  function draw(...trajectories) {
    drawBackground();
    trajectories.forEach((steps, i) => {
      const offset = (i - (trajectories.length - 1) / 2) * cellSize * 0.24;
      const toPixels = ({ cell }) => getCellCentre(cell).map((value) => value + offset);
      Object.assign(context, { lineWidth: cellSize * 0.1, lineCap: "round" });
      steps.slice(1).forEach((step, j) => {
        context.beginPath();
        context.moveTo(...toPixels(steps[j]));
        context.lineTo(...toPixels(step));
        context.strokeStyle = step.colour;
        context.stroke();
      });
      const current = steps.at(-1);
      drawCircle(context, ...toPixels(current), cellSize * 0.27, current.colour);
      if (current.colour === REASON_STYLES.watching[0]) drawEye(context, ...toPixels(current), cellSize * 0.19);
    });
  }
  return { element, draw };
}

export function createCartPoleRenderer() {
  const element = h("canvas.environment.wide", { width: 1200, height: 420, role: "img", ariaLabel: "The cart and its pole" });
  const context = element.getContext("2d");

  function draw([position, , angle], colour) {
    const [x, y] = [600 + position * 220, 340];
    context.clearRect(0, 0, 1200, 420);
    context.fillStyle = "#8885";
    context.fillRect(72, y + 46, 1056, 5);
    for (const edge of [72, 1123]) context.fillRect(edge, y + 16, 5, 30);
    context.beginPath();
    context.roundRect(x - 65, y - 24, 130, 52, 12);
    context.fillStyle = colour;
    context.fill();
    for (const side of [-38, 38]) drawCircle(context, x + side, y + 31, 15, OUTLINE_COLOUR);
    Object.assign(context, { lineWidth: 15, lineCap: "round", strokeStyle: OUTLINE_COLOUR });
    context.beginPath();
    context.moveTo(x, y - 24);
    context.lineTo(x + 270 * Math.sin(angle), y - 24 - 270 * Math.cos(angle));
    context.stroke();
    if (colour === REASON_STYLES.watching[0]) drawEye(context, x, y + 3, 24);
  }
  return { element, draw };
}
