import { json, request } from "./api.js";
import { byId, element, save, saveTable, showTip } from "./dom.js";
import { HeatMap, ORDER } from "./heatmap.js";
import { drawMap, showMapMessage } from "./map.js";

const THREE_LETTERS = "Gly Ala Val Leu Ile Met Phe Tyr Trp Pro Cys Ser Thr Asn Gln His Lys Arg Asp Glu".split(" ");
const RESIDUES_IN_REQUEST = 10_000, CANDIDATES = 5;
const nameOf = (letter) => THREE_LETTERS[ORDER.indexOf(letter)] ?? letter;

let proteins = [], chosen, position, scan;
const heatMap = new HeatMap((column) => choosePosition(column));

// Starting an activity again abandons its request, which the server then drops.
const activities = new Map();
async function start(name, action) {
  activities.get(name)?.abort();
  const { signal } = activities.set(name, new AbortController()).get(name);
  try {
    await action(signal);
  } catch (error) {
    if (signal.aborted) return;
    const text = error instanceof TypeError ? "the server cannot be reached" : error.message;
    Object.assign(byId("error"), { textContent: text[0].toUpperCase() + text.slice(1), hidden: false });
    byId("status").textContent = byId("scan-status").textContent = "";
  }
}

const forServer = (some) => some.map(({ id, sequence, description }) => ({ id, sequence, description }));

const analyse = (body) => start("analyse", async (signal) => {
  byId("error").hidden = byId("results").hidden = byId("save-csv").disabled = true;
  byId("status").textContent = "Reading…";
  ({ proteins } = await json("v1/read", body, signal));
  byId("results").hidden = false;
  byId("fasta").rows = 3;
  byId("count").textContent = `${proteins.length.toLocaleString()} protein${proteins.length > 1 ? "s" : ""}`;
  byId("filter").value = "";
  listProteins();
  chooseProtein(proteins[0]);
  for (let done = 0; done < proteins.length; ) {
    showMapMessage((byId("status").textContent = `Embedding: ${done} of ${proteins.length} done…`));
    const some = [];
    for (let size = 0; size < RESIDUES_IN_REQUEST && done < proteins.length; size += some.at(-1).length) some.push(proteins[done++]);
    const { results } = await json("v1/embed?pooling=mean", { sequences: forServer(some) }, signal);
    some.forEach((protein, at) => (protein.embedding = results[at].embedding));
  }
  drawMap(proteins, chooseProtein);
  chosen.point?.classList.add("chosen");
  byId("status").textContent = "";
  byId("save-csv").disabled = false;
});

function listProteins() {
  const rows = proteins.map((protein) => {
    const button = (protein.button = element("button"));
    button.append(element("b", protein.id), element("span", protein.description, "muted"), element("span", `${protein.length} aa`, "length"));
    button.onclick = () => chooseProtein(protein);
    const row = element("li");
    row.append(button);
    return row;
  });
  byId("proteins").replaceChildren(...rows);
}

function chooseProtein(protein) {
  for (const [each, on] of [[chosen, false], [protein, true]]) {
    each?.button.setAttribute("aria-current", on);
    each?.point?.classList.toggle("chosen", on);
  }
  chosen = protein;
  protein.residues = [...protein.sequence.replaceAll("<mask>", "?")];
  byId("name").textContent = protein.id;
  byId("description").textContent = protein.description.slice(0, 300);
  byId("notes").textContent = protein.notes.length ? `On reading: ${protein.notes.join("; ")}.` : "";
  const blocks = document.createDocumentFragment();
  protein.cells = protein.residues.map((letter, at) => {
    if (at % 10 === 0) blocks.appendChild(element("span", "", "block")).dataset.start = at + 1;
    const cell = blocks.lastChild.appendChild(element("span", letter, "residue"));
    cell.dataset.at = at;
    return cell;
  });
  byId("sequence").replaceChildren(blocks);
  scanChosen();
  choosePosition(protein.residues.includes("?") ? protein.residues.indexOf("?") : Math.floor(protein.length / 3));
}

const choosePosition = (at) => start("predict", async (signal) => {
  chosen.cells[position]?.classList.remove("chosen");
  chosen.cells[(position = at)].classList.add("chosen");
  heatMap.mark(at);
  const own = chosen.residues[at];
  byId("site-title").textContent = own === "?" ? `Expected at position ${at + 1}` : `Expected if ${nameOf(own)} ${at + 1} is hidden`;
  byId("candidates").replaceChildren();
  const { results } = await json("v1/predict", { sequences: [chosen.sequence], positions: [at + 1], top_k: 20 }, signal);
  const { top } = results[0].predictions.find((site) => site.position === at + 1);
  for (const { residue, probability } of top.filter((each, rank) => rank < CANDIDATES || each.residue === own)) {
    const row = element("li", "", residue === own ? "own" : ""), bar = element("i");
    bar.style.width = `${100 * probability}%`;
    row.append(element("span", `${residue} ${nameOf(residue)}`), bar, element("span", `${(100 * probability).toFixed(1)}%`));
    byId("candidates").append(row);
  }
});

const scanChosen = () => start("scan", async (signal) => {
  const method = byId("method").value, columns = [];
  heatMap.show(chosen.residues, columns);
  byId("save-scan").disabled = true;
  byId("scan-status").textContent = method === "masked" ? `Scoring ${chosen.length} masked copies…` : "Scoring…";
  scan = await json("v1/score", { sequence: chosen.sequence.replaceAll("<mask>", "X"), method }, signal);
  scan.mutants.forEach((mutant, at) => {
    (columns[mutant.slice(1, -1) - 1] ??= [])[ORDER.indexOf(mutant.at(-1))] = scan.scores[at];
  });
  heatMap.show(chosen.residues, columns);
  columns.forEach((scores, at) => {
    const harm = -scores.reduce((sum, score) => sum + score) / (ORDER.length - 1) / heatMap.reach;
    chosen.cells[at].style.background = `rgb(232 110 76 / ${Math.max(harm, 0) ** 2 * 0.9})`;
  });
  byId("scan-status").textContent = "";
  byId("save-scan").disabled = false;
});

const download = (name, query, some) => start(name, async (signal) => {
  byId("status").textContent = `Preparing ${name}…`;
  save(name, await (await request(`v1/embed?${query}`, { sequences: forServer(some) }, signal)).blob());
  byId("status").textContent = "";
});

byId("run").onclick = () => analyse(byId("fasta").value);
byId("choose").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  if (target.files.length) analyse(target.files[0]);
  target.value = "";
};
byId("example").onclick = () => start("example", async () => {
  analyse((byId("fasta").value = await (await request("static/example.fasta")).text()));
});
byId("filter").oninput = ({ target }) => {
  for (const { button } of proteins) button.hidden = !button.textContent.toLowerCase().includes(target.value.toLowerCase());
};
byId("sequence").onclick = ({ target }) => target.dataset.at && choosePosition(Number(target.dataset.at));
byId("sequence").onmousemove = (event) => {
  const { at } = event.target.dataset;
  showTip(event, at ? `${nameOf(chosen.residues[at])} ${Number(at) + 1}` : "");
};
byId("sequence").onmouseleave = (event) => showTip(event, "");
byId("sequence").onkeydown = ({ key }) => {
  const next = position + { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (chosen.cells[next]) choosePosition(next);
};
byId("method").onchange = scanChosen;
byId("save-h5").onclick = () => download("embeddings.h5", "pooling=mean&format=h5", proteins);
byId("save-residues").onclick = () => download("residues.npz", "format=npz", [chosen]);
byId("save-scan").onclick = () => saveTable("scores.csv", [["id", "mutant", "score"], ...scan.mutants.map((mutant, at) => [chosen.id, mutant, scan.scores[at]])]);
byId("save-csv").onclick = () => saveTable("embeddings.csv", [
  ["id", "description", ...proteins[0].embedding.keys()],
  ...proteins.map(({ id, description, embedding }) => [id, description, ...embedding]),
]);

for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type !== "drop") return;
    const { files } = event.dataTransfer;
    if (files.length === 1) analyse(files[0]);
    else start("analyse", () => Promise.reject(new Error("drop one file at a time")));
  });
}

start("info", async () => {
  const info = await json("info");
  byId("model").textContent = `${info.model} on ${info.device}`;
});
