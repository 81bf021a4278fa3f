// All text reaches the page through textContent or text nodes, never as HTML.

const getElement = (id) => document.getElementById(id);
const [input, output, source, target] = ["input", "output", "source", "target"].map(getElement);
// The alignment indexes the words of Python's str.split(), whose whitespace differs from JavaScript's \s.
const WHITESPACE = /([\p{White_Space}\x1c-\x1f]+)/u;
const CONTEXT_WORD_COUNT = 8;
const ALTERNATIVE_COUNT = 3;
const MAX_CHARACTERS_FOR_ALTERNATIVES = 500;

let shown = { sourceWords: [], targetWords: [], alignment: [], selectedIndex: -1 };
let controller = new AbortController();

async function fetchResponse(url, options) {
  const response = await fetch(url, options);
  if (response.ok) return response;
  const body = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
  throw new Error(body.error);
}

const fetchJson = async (url, options) => (await fetchResponse(url, options)).json();

function createElement(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function showList(id, items) {
  getElement(id).hidden = !items.length;
  getElement(id).lastElementChild.replaceChildren(...items.map((item) => createElement("li", item, { dir: "auto" })));
}

function selectWord(index) {
  shown.selectedIndex = index;
  shown.targetWords.forEach((word, i) => word.classList.toggle("selected", i === index));
  const aligned = shown.alignment.filter(([, j]) => j === index).map(([i]) => i);
  if (!aligned.length) {
    getElement("context").textContent = index < 0 ? "" : "No source word is aligned with this word.";
    return;
  }
  const start = Math.max(0, Math.min(...aligned) - CONTEXT_WORD_COUNT);
  const words = shown.sourceWords.slice(start, Math.max(...aligned) + CONTEXT_WORD_COUNT + 1);
  const nodes = words.flatMap((word, i) => [aligned.includes(start + i) ? createElement("mark", word) : word, " "]);
  getElement("context").replaceChildren(...nodes);
}

function showTranslation(text, { translatedText = "", alignment = [], alternatives = [], warnings = [], detectedLanguage }) {
  // Splitting at a capturing group puts the words at even indices.
  const nodes = translatedText.split(WHITESPACE).map((part, i) => (part && i % 2 === 0 ? createElement("span", part) : part));
  const sourceWords = text.split(WHITESPACE).filter((part, i) => part && i % 2 === 0);
  shown = { sourceWords, targetWords: nodes.filter((node) => node instanceof Element), alignment };
  output.replaceChildren(...nodes);
  output.lang = target.value;
  selectWord(-1);
  showList("alternatives", alternatives);
  showList("warnings", warnings);
  const detected = languages.find(({ code }) => code === detectedLanguage?.language);
  source.options[0].text = detected ? `Detected: ${detected.name}` : "Detect language";
}

const getCommonFields = () => ({ source: source.value, target: target.value, api_key: getElement("key").value });

async function translateInput() {
  controller.abort(); // the server then stops that request's work
  controller = new AbortController();
  const [{ signal }, q] = [controller, input.value];
  const alternatives = q.length <= MAX_CHARACTERS_FOR_ALTERNATIVES ? ALTERNATIVE_COUNT : 0;
  const body = JSON.stringify({ q, alternatives, alignment: true, ...getCommonFields() });
  let [result, message] = [{}, ""];
  output.ariaBusy = "true";
  try {
    const headers = { "Content-Type": "application/json" };
    if (q.trim()) result = await fetchJson("translate", { method: "POST", headers, body, signal });
  } catch (error) {
    message = error.message;
  }
  if (signal.aborted) return;
  output.ariaBusy = "false";
  getElement("error").textContent = message;
  showTranslation(q, result);
}

async function translateFile(file) {
  const status = getElement("file-status");
  const body = new FormData();
  for (const entry of Object.entries({ ...getCommonFields(), file })) body.append(...entry);
  status.className = "";
  status.textContent = `Translating ${file.name}…`;
  showList("file-warnings", []);
  try {
    const { translatedFileUrl, warnings } = await fetchJson("translate_file", { method: "POST", body });
    // A relative URL also works behind a proxy. The page keeps the file, because the server serves it only once.
    const response = await fetchResponse(`download_file/${translatedFileUrl.split("/").at(-1)}`);
    const name = decodeURIComponent(response.headers.get("Content-Disposition").split("''")[1]);
    const link = createElement("a", name, { href: URL.createObjectURL(await response.blob()), download: name });
    status.replaceChildren("Translated: ", link);
    showList("file-warnings", warnings);
    link.click();
  } catch (error) {
    status.className = "failed";
    status.textContent = error.message;
  }
}

function updateTargets() {
  const sources = languages.filter(({ code }) => [code, "auto"].includes(source.value));
  const targets = languages.filter(({ code }) => sources.some(({ targets }) => targets.includes(code)));
  const previous = target.value;
  target.replaceChildren(...targets.map(({ code, name }) => new Option(name, code, false, code === previous)));
}

const [languages, settings] = await Promise.all([fetchJson("languages"), fetchJson("frontend/settings")]);
const sourceOptions = languages.filter(({ targets }) => targets.length).map(({ code, name }) => new Option(name, code));
source.append(new Option("Detect language", "auto"), ...sourceOptions);
source.value = settings.language.source.code;
updateTargets();
getElement("key-field").hidden = !settings.keyRequired;
getElement("file").accept = settings.supportedFilesFormat.join(",");

let timer;
input.addEventListener("input", () => {
  clearTimeout(timer);
  timer = setTimeout(translateInput, settings.frontendTimeout);
});
source.addEventListener("change", updateTargets);
for (const element of [source, target, getElement("key")]) element.addEventListener("change", translateInput);
output.addEventListener("pointerover", ({ target: word }) => {
  if (word !== output) selectWord(shown.targetWords.indexOf(word));
});
output.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key] * (output.matches(":dir(rtl)") ? -1 : 1);
  if (!step || !shown.targetWords.length) return;
  event.preventDefault();
  selectWord(Math.min(Math.max(shown.selectedIndex + step, 0), shown.targetWords.length - 1));
});
getElement("file").addEventListener("change", ({ target: picker }) => {
  if (picker.files.length) translateFile(picker.files[0]);
  picker.value = ""; // so that the same file can be chosen again
});
document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
document.addEventListener("drop", async (event) => {
  const files = [...event.dataTransfer.files];
  if (files.length) event.preventDefault();
  for (const file of files) await translateFile(file);
});
translateInput(); // for text that was typed during loading, or that the browser restored
