// The review's state. A choice is { keep, category }, or null for undecided.

const isSameChoice = (first, second) => first?.keep === second?.keep && first?.category === second?.category;

/** A list in the browser's storage, which every tab of the page shares. */
class StoredList {
  items = [];
  /** A browser may deny a local file any storage, or run out of it. The list is then kept in memory. */
  isStored = true;
  #key;
  #text = null;

  constructor(key) {
    this.#key = key;
  }

  /** Load the list, which another tab may have changed. */
  read() {
    if (!this.isStored) return;
    try {
      const text = localStorage.getItem(this.#key);
      // Storage that was cleared must not empty a page that is still open.
      if (text === null || text === this.#text) return;
      this.items = JSON.parse(text);
      this.#text = text;
    } catch {
      this.isStored = false;
    }
  }

  write(items) {
    this.items = items;
    this.#text = JSON.stringify(items);
    try {
      localStorage.setItem(this.#key, this.#text);
      this.isStored = true;
    } catch {
      this.isStored = false;
    }
  }
}

/** Return whichever of two records is newer, or `first` on a tie. `second` may be undefined. */
const selectNewer = (first, second) => (second && second[1] > first[1] ? second : first);

/**
 * The library's choices, and the edits made in the browser. Each is a record [choice, timestamp], and the newest wins.
 * So an edit survives a rebuild, and yields to a newer choice that the rebuild followed.
 */
class Decisions {
  #builtRecords;
  #cutoutIds;
  #storedEdits;
  #storedSavedEdits;
  /** For each step, the [id, choice] pairs that undo it. */
  #history;
  #edits;
  #savedEdits;
  #legacyChoices;

  /** Stored edits of cut-outs that are not in `cutoutIds` are preserved but ignored. */
  constructor(pageData, cutoutIds) {
    const choices = new Map(pageData.choices);
    const timestamps = new Map(pageData.timestamps);
    const builtIds = [...choices.keys(), ...timestamps.keys()];
    this.#builtRecords = new Map(builtIds.map((id) => [id, [choices.get(id) ?? null, timestamps.get(id) ?? 0]]));
    this.#cutoutIds = new Set(cutoutIds);
    this.#storedEdits = new StoredList(`fcformer-review-${pageData.library}-edits`);
    this.#storedSavedEdits = new StoredList(`fcformer-review-${pageData.library}-saved`);
    this.#history = new StoredList(`fcformer-review-${pageData.library}-history`);
    this.refresh();
    this.#importLegacySteps(pageData.checksum);
  }

  /** Import the edits of an earlier release's page, which stored untimestamped steps under the library's checksum. */
  #importLegacySteps(checksum) {
    const steps = new StoredList(`fcformer-review-${checksum}-steps`);
    steps.read();
    this.#legacyChoices = new Map(steps.items.flat());
    const missing = [...this.#legacyChoices].filter(([id]) => !this.#edits.has(id));
    if (missing.length === 0) return;
    // Timestamp 1 is newer than the library's untimestamped choices, and older than any edit.
    for (const [id, choice] of missing) this.#edits.set(id, [choice, 1]);
    this.#storedEdits.write([...this.#edits]);
  }

  refresh() {
    for (const list of [this.#storedEdits, this.#storedSavedEdits, this.#history]) list.read();
    this.#edits = new Map(this.#storedEdits.items);
    this.#savedEdits = new Map(this.#storedSavedEdits.items);
  }

  get isStored() {
    return this.#storedEdits.isStored;
  }

  /** The first cut-out of the latest step, if there is a step. */
  get latestId() {
    return this.#history.items[this.#findLatestStepIndex()]?.find(([id]) => this.#cutoutIds.has(id))[0];
  }

  get hasBeenSaved() {
    return this.#listEditedIds().some((id) => this.#savedEdits.has(id));
  }

  /** Whether any choice differs from the last file saved or, before the first, from the library's. */
  get hasUnsaved() {
    const isSaved = (id) => isSameChoice(this.getChoice(id), this.#getRecord(id, this.#savedEdits)[0]);
    return !this.#listEditedIds().every(isSaved);
  }

  getChoice(id) {
    return this.#getRecord(id, this.#edits)[0];
  }

  /** Apply one undoable step, given as [id, choice] pairs. */
  decide(pairs) {
    const changes = pairs.filter(([id, choice]) => !isSameChoice(choice, this.getChoice(id)));
    if (changes.length === 0) return;
    this.#history.write([...this.#history.items, changes.map(([id]) => [id, this.getChoice(id)])]);
    this.#writeEdits(changes);
  }

  undo() {
    const index = this.#findLatestStepIndex();
    this.#writeEdits(this.#history.items[index]);
    this.#history.write(this.#history.items.toSpliced(index, 1));
  }

  /** Return the [id, record] pairs for a file. A null choice overrides the library's, or an earlier file's. */
  listRecords() {
    const ids = new Set([...this.#builtRecords.keys(), ...this.#listEditedIds()]);
    return [...ids].map((id) => [id, this.#getRecord(id, this.#edits)]);
  }

  markSaved() {
    for (const id of this.#listEditedIds()) this.#savedEdits.set(id, this.#edits.get(id));
    this.#storedSavedEdits.write([...this.#savedEdits]);
  }

  #writeEdits(pairs) {
    for (const [id, choice] of pairs) {
      // The increment orders edits within one millisecond, and after a choice from a machine whose clock is ahead.
      const timestamp = Math.max(Date.now(), this.#getRecord(id, this.#edits)[1] + 1);
      const hasOlderRecord = [this.#builtRecords, this.#savedEdits, this.#legacyChoices].some((map) => map.has(id));
      if (choice || hasOlderRecord) this.#edits.set(id, [choice, timestamp]);
      else this.#edits.delete(id);
    }
    this.#storedEdits.write([...this.#edits]);
  }

  #listEditedIds() {
    return [...this.#edits.keys()].filter((id) => this.#cutoutIds.has(id));
  }

  #findLatestStepIndex() {
    return this.#history.items.findLastIndex((step) => step.some(([id]) => this.#cutoutIds.has(id)));
  }

  #getRecord(id, edits) {
    return selectNewer(this.#builtRecords.get(id) ?? [null, 0], edits.get(id));
  }
}
