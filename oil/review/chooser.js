// The Relabel dialog: a text box that filters the classes.

/** Ignore case, spaces, hyphens and underscores, as a build does. */
const normalizeName = (text) => text.normalize("NFC").toLowerCase().replace(/[\s_-]+/g, "");

/** Return a map from the name of each class that matches `text` to its label, best match first. */
function findMatchingClasses(classes, text) {
  const query = normalizeName(text);
  const isExact = (name) => normalizeName(name) === query;
  const isWordPrefix = (name) => [name, ...name.split(/[\s_-]+/)].some((word) => normalizeName(word).startsWith(query));
  const contains = (name) => normalizeName(name).includes(query);
  const labels = new Map();
  for (const matches of [isExact, isWordPrefix, contains]) {
    for (const { name } of classes) {
      if (!labels.has(name) && matches(name)) labels.set(name, name);
    }
    for (const { name, aliases } of classes) {
      const alias = aliases.find(matches);
      if (!labels.has(name) && alias) labels.set(name, `${name} (${alias})`);
    }
  }
  return labels;
}

class ClassChooser {
  #dialog = getElement("chooser");
  #query = getElement("query");
  #matches = getElement("matches");
  #classes;
  #onSelect;

  constructor(classes, onSelect) {
    this.#classes = classes;
    this.#onSelect = onSelect;
    this.#query.addEventListener("input", () => this.#filter());
    this.#query.addEventListener("keydown", (event) => this.#moveByArrow(event));
    this.#matches.addEventListener("dblclick", (event) => this.#confirm(event));
    this.#dialog.addEventListener("submit", (event) => this.#confirm(event));
    getElement("cancel").addEventListener("click", () => this.#dialog.close());
  }

  get isOpen() {
    return this.#dialog.open;
  }

  open(category) {
    this.#query.value = "";
    this.#filter();
    this.#matches.value = category;
    this.#dialog.showModal();
  }

  #filter() {
    const labels = findMatchingClasses(this.#classes, this.#query.value);
    const options = [...labels].map(([name, label]) => new Option(label, name));
    const noMatchMessage = "No class matches. To add one, run fcformer-oil build --class-file FILE.";
    this.#matches.replaceChildren(...options);
    this.#matches.selectedIndex = normalizeName(this.#query.value) ? 0 : -1;
    getElement("noMatch").textContent = options.length > 0 ? "" : noMatchMessage;
    getElement("confirm").disabled = options.length === 0;
  }

  #moveByArrow(event) {
    const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!step) return;
    event.preventDefault();
    const index = this.#matches.selectedIndex + step;
    if (this.#matches.options[index]) this.#matches.selectedIndex = index;
  }

  #confirm(event) {
    event.preventDefault();
    if (!this.#matches.value) return;
    this.#dialog.close();
    this.#onSelect(this.#matches.value);
  }
}
