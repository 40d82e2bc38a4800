// Only the visible columns are drawn: a canvas as wide as titin is more than browsers allow.
import { byId, showTip } from "./dom.js";

// Similar side chains are neighbours.
export const ORDER = "GAVLIMFYWPCSTNQHKRDE";
const CELL = 13, TOP = 18, BOTTOM = 20, HEIGHT = TOP + ORDER.length * CELL + BOTTOM;
const HARMFUL = [178, 24, 43], NEUTRAL = [247, 247, 247], FAVOURED = [33, 102, 172];

function colour(score, reach) {
  const end = score < 0 ? HARMFUL : FAVOURED, share = Math.min(Math.abs(score) / reach, 1);
  return `rgb(${NEUTRAL.map((start, at) => start + share * (end[at] - start))})`;
}

function surface(canvas, width) {
  Object.assign(canvas, { width: width * devicePixelRatio, height: HEIGHT * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${HEIGHT}px` });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(pen, { font: "11px monospace", textAlign: "center", textBaseline: "middle", fillStyle: "#1c2530" });
}

export class HeatMap {
  constructor(choose) {
    this.residues = [];
    this.scroller = byId("heat-scroll");
    this.scroller.onscroll = () => this.draw();
    new ResizeObserver(() => this.draw()).observe(byId("heat-frame"));
    const canvas = byId("heat"), columnAt = (event) => Math.floor((event.offsetX + this.scroller.scrollLeft) / CELL);
    canvas.onclick = (event) => columnAt(event) < this.residues.length && choose(columnAt(event));
    canvas.onmouseleave = (event) => showTip(event, "");
    canvas.onmousemove = (event) => {
      const column = columnAt(event), row = Math.floor((event.offsetY - TOP) / CELL), score = this.columns?.[column]?.[row];
      showTip(event, score === undefined ? "" : `${this.residues[column]}${column + 1}${ORDER[row]}: ${score.toFixed(2)}`);
    };
  }

  // `columns[position][row]` are scores; a position that has none is drawn grey.
  show(residues, columns) {
    Object.assign(this, { residues, columns });
    const sizes = Float32Array.from(columns.flat(), Math.abs).sort();
    this.reach = Math.max(Math.ceil(sizes[Math.floor(0.98 * sizes.length)] ?? 1), 1);
    byId("low").textContent = `harmful −${this.reach}`;
    byId("high").textContent = `+${this.reach} favoured`;
    byId("heat-width").style.width = `${residues.length * CELL + CELL}px`;
    this.draw();
  }

  mark(column) {
    this.marked = column;
    const { scrollLeft, clientWidth } = this.scroller, x = column * CELL;
    if (x < scrollLeft || x + CELL > scrollLeft + clientWidth) this.scroller.scrollLeft = x - clientWidth / 2;
    this.draw();
  }

  draw() {
    const letters = surface(byId("heat-letters"), 16);
    [...ORDER].forEach((letter, row) => letters.fillText(letter, 6, TOP + (row + 0.5) * CELL));
    const { scrollLeft, clientWidth } = this.scroller;
    const pen = surface(byId("heat"), Math.min(clientWidth, this.residues.length * CELL + CELL));
    pen.translate(-scrollLeft, 0);
    const last = Math.min((scrollLeft + clientWidth) / CELL, this.residues.length);
    for (let column = Math.floor(scrollLeft / CELL); column < last; column++) {
      const x = column * CELL, own = ORDER.indexOf(this.residues[column]);
      for (let row = 0; row < ORDER.length; row++) {
        pen.fillStyle = this.columns[column] ? colour(this.columns[column][row], this.reach) : "#e9edf1";
        pen.fillRect(x, TOP + row * CELL, CELL - 0.5, CELL - 0.5);
      }
      pen.fillStyle = "#1c2530";
      pen.fillText(this.residues[column], x + CELL / 2, TOP / 2);
      if (own >= 0) pen.fillRect(x + CELL / 2 - 2, TOP + (own + 0.5) * CELL - 2, 3.5, 3.5);
      if (column % 10 === 9 || column === 0) pen.fillText(column + 1, x + CELL / 2, HEIGHT - BOTTOM / 2);
    }
    pen.lineWidth = 1.5;
    pen.strokeRect(this.marked * CELL, 1, CELL, HEIGHT - BOTTOM - 1);
  }
}
