// Canvas renderer for the game: stars, asteroids with their outcome markers, the ship and its beam.

const TAU = 2 * Math.PI;
const SHIP_COLOURS = { own: ["#dce9ff", "#3f9df0"], teacher: ["#ffe9c4", "#f09a2e"] };
const MIN_COLUMN_WIDTH = 24; // An asteroid's column, in pixels. If they do not all fit, the view scrolls.

function createSeededRandom(seed) {
  return () => (seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0) / 2 ** 32;
}

function generateAsteroids(count, seed) {
  const random = createSeededRandom(seed);
  const firstHue = 360 * random();
  return Array.from({ length: count }, (_, i) => ({
    hue: (firstHue + 137.5 * i) % 360,
    outline: Array.from({ length: 8 + Math.floor(5 * random()) }, () => 0.76 + 0.24 * random()),
    craters: Array.from({ length: 3 }, (_, j) => [j * 2.1 + random(), 0.2 + 0.3 * random(), 0.09 + 0.12 * random()]),
    tilt: TAU * random(),
  }));
}

/** Sizes in pixels, such that the ship, the asteroids and `pulls` markers over one asteroid all fit. */
export function computeLayout(width, height, asteroidCount, pulls) {
  const columnWidth = Math.min(Math.max(width / (asteroidCount + 0.4), MIN_COLUMN_WIDTH), 150, height * 0.3);
  const [radius, shipSize] = [columnWidth * 0.42, Math.min(38, height * 0.1)];
  const asteroidY = height * 0.45;
  const markerBaseY = asteroidY - radius * 1.25;
  const getSpacing = (perRow) => Math.min((columnWidth * 0.86) / perRow, markerBaseY / Math.ceil(pulls / perRow));
  let markersPerRow = columnWidth < 50 ? 2 : 5;
  while (getSpacing(markersPerRow + 1) > getSpacing(markersPerRow)) markersPerRow++;
  return { columnWidth, radius, asteroidY, shipSize, shipY: height - 1.45 * shipSize, markerBaseY, markersPerRow, markerSpacing: getSpacing(markersPerRow) };
}

export function createGameRenderer(canvas) {
  const context = canvas.getContext("2d");
  const random = createSeededRandom(7);
  const stars = Array.from({ length: 130 }, () => [random(), random(), random()]);
  // State set by games.js. Each frame moves `shipPosition` towards `arm`, and decays `beamOpacity` to 0.
  const view = { asteroids: [], shots: [], pulls: 1, pilot: "own", arm: 0, shipPosition: 0, beamArm: 0, beamOpacity: 0 };
  view.setAsteroids = (count, seed) => (view.asteroids = generateAsteroids(count, seed));

  function fillPolygon(points, colour) {
    context.beginPath();
    points.forEach((point) => context.lineTo(...point));
    context.closePath();
    context.fillStyle = colour;
    context.fill();
  }

  function fillEllipse(x, y, width, height, colour) {
    context.beginPath();
    context.ellipse(x, y, width, height, 0, 0, TAU);
    context.fillStyle = colour;
    context.fill();
  }

  function withTransform(x, y, scale, draw) {
    context.save();
    context.translate(x, y);
    context.scale(scale, scale);
    draw();
    context.restore();
  }

  function drawAsteroid({ hue, outline, craters, tilt }) {
    const gradient = context.createRadialGradient(-0.4, -0.45, 0.1, 0, 0, 1.1);
    gradient.addColorStop(0, `hsl(${hue} 32% 66%)`);
    gradient.addColorStop(1, `hsl(${hue} 30% 26%)`);
    const fromPolar = (angle, radius) => [radius * Math.cos(angle + tilt), radius * Math.sin(angle + tilt)];
    fillPolygon(outline.map((radius, i) => fromPolar((TAU * i) / outline.length, radius)), gradient);
    for (const [angle, radius, size] of craters) fillEllipse(...fromPolar(angle, radius), size, size * 0.85, `hsl(${hue} 30% 20% / 45%)`);
  }

  /** A gem for a hit and a cross for a miss, so that colour is never the only cue. */
  function drawOutcome(reward) {
    if (reward === 1) return fillPolygon([[0, -1.1], [0.85, 0], [0, 1.1], [-0.85, 0]], "#35d68f");
    if (reward === null) return fillEllipse(0, 0, 0.6, 0.6, "#8790b5");
    for (const side of [1, -1]) fillPolygon([[-0.85, -0.55 * side], [-0.55, -0.85 * side], [0.85, 0.55 * side], [0.55, 0.85 * side]], "#ff6459");
  }

  function drawShip([hull, trim]) {
    fillPolygon([[-0.2, 0.6], [0, 1.25], [0.2, 0.6]], "#ffb347");
    fillPolygon([[0, -0.3], [0.95, 0.55], [0.95, 0.85], [0, 0.5], [-0.95, 0.85], [-0.95, 0.55]], trim);
    fillPolygon([[0, -1], [0.3, -0.25], [0.34, 0.68], [-0.34, 0.68], [-0.3, -0.25]], hull);
    fillEllipse(0, -0.12, 0.15, 0.26, "#12315c");
  }

  function draw(width, height) {
    const count = view.asteroids.length;
    const { columnWidth, radius, asteroidY, shipSize, shipY, markerBaseY, markersPerRow, markerSpacing } = computeLayout(width, height, count, view.pulls);
    const spareWidth = width - columnWidth * count;
    const left = spareWidth >= 0 ? spareWidth / 2 : Math.max(Math.min(width / 2 - (view.shipPosition + 0.5) * columnWidth, 0), spareWidth);
    const getArmX = (arm) => left + (arm + 0.5) * columnWidth;
    for (const [x, y, brightness] of stars) fillEllipse(((x * width + left * 0.2 * brightness) % width + width) % width, y * height, 0.5 + brightness, 0.5 + brightness, `rgb(220 230 255 / ${15 + 50 * brightness}%)`);
    if (view.beamOpacity > 0) {
      context.fillStyle = `rgb(255 244 190 / ${view.beamOpacity})`;
      context.fillRect(getArmX(view.beamArm) - 2.5, asteroidY, 5, shipY - asteroidY - shipSize);
    }
    view.asteroids.forEach((asteroid, arm) => {
      if (arm === view.arm) fillEllipse(getArmX(arm), asteroidY, radius * 1.17, radius * 1.17, `rgb(190 215 255 / ${0.22 + (arm === view.beamArm ? 0.5 * view.beamOpacity : 0)})`);
      withTransform(getArmX(arm), asteroidY, radius, () => drawAsteroid(asteroid));
      view.shots.filter((shot) => shot.arm === arm).forEach(({ reward }, i) => {
        const [column, row] = [(i % markersPerRow) - (markersPerRow - 1) / 2, Math.floor(i / markersPerRow) + 0.5];
        withTransform(getArmX(arm) + column * markerSpacing, markerBaseY - row * markerSpacing, markerSpacing * 0.44, () => drawOutcome(reward));
      });
    });
    for (const [side, hidden] of [[0, left < -1], [1, left > spareWidth + 1]]) {
      if (hidden) withTransform(side ? width - 14 : 14, asteroidY + radius + 30, side ? 9 : -9, () => fillPolygon([[-0.6, -1], [0.8, 0], [-0.6, 1]], "#aab4dd"));
    }
    if (count) withTransform(getArmX(view.shipPosition), shipY, shipSize, () => drawShip(SHIP_COLOURS[view.pilot]));
  }

  let previousTime = 0;
  function renderFrame(now) {
    const [width, height, seconds] = [canvas.clientWidth, canvas.clientHeight, (now - previousTime) / 1000];
    previousTime = now;
    view.shipPosition += (view.arm - view.shipPosition) * Math.min(18 * seconds, 1);
    view.beamOpacity = Math.max(view.beamOpacity - 4 * seconds, 0);
    const state = JSON.stringify([width, height, view.asteroids[0]?.hue, view.shots.length, view.pilot, view.arm, view.beamArm, view.shipPosition.toFixed(2), view.beamOpacity]);
    if (state !== canvas.renderedState) {
      Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio, renderedState: state });
      context.scale(devicePixelRatio, devicePixelRatio);
      draw(width, height);
    }
    requestAnimationFrame(renderFrame);
  }
  requestAnimationFrame(renderFrame);
  return view;
}
