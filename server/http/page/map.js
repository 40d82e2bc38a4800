// The proteins' embeddings on their first two principal components.
import { byId, showTip } from "./dom.js";

const WIDTH = 640, HEIGHT = 330, MARGIN = 40, MOST_LABELS = 40, ITERATIONS = 100;

function dot(a, b) {
  let sum = 0;
  for (let at = 0; at < a.length; at++) sum += a[at] * b[at];
  return sum;
}

function addScaled(target, source, factor) {
  for (let at = 0; at < target.length; at++) target[at] += factor * source[at];
}

export function principalComponents(vectors) {
  const mean = new Float64Array(vectors[0].length);
  for (const vector of vectors) addScaled(mean, vector, 1 / vectors.length);
  const rows = vectors.map((vector) => mean.map((centre, at) => vector[at] - centre));
  const total = rows.reduce((sum, row) => sum + dot(row, row), 0);
  return [0, 1].map(() => {
    let axis = mean.map((_, at) => Math.sin(at + 1));
    for (let step = 0; step < ITERATIONS; step++) {
      const next = new Float64Array(mean.length);
      for (const row of rows) addScaled(next, row, dot(row, axis));
      const size = Math.sqrt(dot(next, next)) || 1;
      axis = next.map((value) => value / size);
    }
    const scores = rows.map((row) => dot(row, axis));
    rows.forEach((row, at) => addScaled(row, axis, -scores[at]));
    const share = total > 1e-6 ? dot(scores, scores) / total : 0;
    // Stretched to the frame, rounding errors would look like differences.
    return { scores: share > 1e-6 ? scores : scores.map(() => 0), share };
  });
}

function add(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return byId("map").appendChild(node);
}

function spread(scores, from, to) {
  const low = Math.min(...scores), span = Math.max(...scores) - low;
  return scores.map((score) => from + (span ? (score - low) / span : 0.5) * (to - from));
}

export function showMapMessage(text) {
  byId("map").replaceChildren();
  add("text", { x: WIDTH / 2, y: HEIGHT / 2, "text-anchor": "middle" }, text);
}

export function drawMap(proteins, choose) {
  if (proteins.length < 2) return showMapMessage("Give two or more proteins to see a map");
  byId("map").replaceChildren();
  const [first, second] = principalComponents(proteins.map((protein) => protein.embedding));
  const xs = spread(first.scores, MARGIN, WIDTH - MARGIN), ys = spread(second.scores, HEIGHT - MARGIN, MARGIN / 2);
  const title = (number, { share }) => `PC ${number} (${Math.round(100 * share)}% of variance)`;
  add("text", { x: WIDTH / 2, y: HEIGHT - 8, "text-anchor": "middle" }, title(1, first));
  add("text", { transform: `translate(16 ${HEIGHT / 2}) rotate(-90)`, "text-anchor": "middle" }, title(2, second));
  const few = proteins.length <= MOST_LABELS;
  proteins.forEach((protein, at) => {
    const point = add("circle", { cx: xs[at], cy: ys[at], r: few ? 6 : 3.5 });
    point.onclick = () => choose(protein);
    point.onmousemove = (event) => showTip(event, `${protein.id} ${protein.description}`.slice(0, 200));
    point.onmouseleave = (event) => showTip(event, "");
    protein.point = point;
  });
  if (few) proteins.forEach((protein, at) => label(protein.id.slice(0, 24), xs[at], ys[at]));
}

// Tries each side of the point, and gives up if all are taken: the name is still there on hover.
function label(text, x, y) {
  const taken = [...byId("map").children].map((node) => node.getBBox());
  for (const [dx, dy, anchor] of [[9, 4, "start"], [-9, 4, "end"], [0, -10, "middle"], [0, 18, "middle"]]) {
    const node = add("text", { x: x + dx, y: y + dy, "text-anchor": anchor }, text);
    const box = node.getBBox(), right = box.x + box.width, bottom = box.y + box.height;
    const meets = (other) => box.x < other.x + other.width && other.x < right && box.y < other.y + other.height && other.y < bottom;
    if (box.x > 20 && right < WIDTH && !taken.some(meets)) return;
    node.remove();
  }
}
