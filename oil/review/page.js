// The grid of cut-outs, and what the keys and buttons do.

const pageData = JSON.parse(getElement("pageData").textContent);
const classes = new Map(pageData.classes.map((occluderClass) => [occluderClass.name, occluderClass]));
// Read once: at 20,000 tiles, querying the DOM on every key press is slow.
const tiles = [...document.querySelectorAll("figure")].map((element) => ({
  element,
  id: element.dataset.id,
  category: element.dataset.category,
  image: element.querySelector("img"),
  caption: null,
}));
const decisions = new Decisions(pageData, tiles.map((tile) => tile.id));
const viewer = new Viewer(pageData.cropMeters);
const chooser = new ClassChooser(pageData.classes, (category) => {
  runAction(() => decideCurrent({ keep: true, category }));
});
let currentIndex = 0;

const getCategory = (tile) => decisions.getChoice(tile.id)?.category ?? tile.category;
const findTileIndex = (id) => tiles.findIndex((tile) => tile.id === id);

function getState(tile) {
  const choice = decisions.getChoice(tile.id);
  if (!choice) return "undecided";
  return choice.keep ? "kept" : "dropped";
}

function renderState() {
  const counts = { kept: 0, dropped: 0, undecided: 0 };
  for (const tile of tiles) {
    const state = getState(tile);
    counts[state] += 1;
    const caption = { undecided: "", kept: `✓ ${getCategory(tile)}`, dropped: "✗ dropped" }[state];
    if (caption === tile.caption) continue;
    tile.caption = caption;
    tile.element.className = state;
    tile.element.lastElementChild.textContent = caption;
  }
  let status = Object.entries(counts).map(([state, count]) => `${count} ${state}`).join(", ");
  if (decisions.hasUnsaved) status += "; not saved";
  else if (decisions.hasBeenSaved) status += "; saved";
  getElement("status").textContent = status;
  getElement("undo").disabled = decisions.latestId === undefined;
  const storageWarning = "This browser cannot store your choices. Save before leaving.";
  getElement("notice").textContent = decisions.isStored ? "" : storageWarning;
  showCurrent();
}

function showCurrent() {
  const tile = tiles[currentIndex];
  const isOtherPedestrian = (other) => other !== tile && other.image && getCategory(other) === "pedestrian";
  const pedestrian = tiles.find((other) => isOtherPedestrian(other) && getState(other) !== "dropped");
  viewer.show(tile.image?.src, classes.get(getCategory(tile)), pedestrian?.image.src);
  getElement("description").textContent = `${getCategory(tile)}: ${tile.element.dataset.description}`;
  getElement("source").textContent = tile.element.dataset.source;
  getElement("source").title = tile.element.dataset.source;
}

function selectTile(index) {
  tiles[currentIndex].element.removeAttribute("aria-selected");
  currentIndex = Math.min(Math.max(index, 0), tiles.length - 1);
  const { element } = tiles[currentIndex];
  element.setAttribute("aria-selected", "true");
  element.focus({ preventScroll: true });
  element.scrollIntoView({ block: "nearest" });
  showCurrent();
}

// Each class starts a new row, so rows differ in length.
function moveByRow(direction) {
  const { offsetTop, offsetLeft } = tiles[currentIndex].element;
  let index = currentIndex;
  while (tiles[index]?.element.offsetTop === offsetTop) index += direction;
  if (!tiles[index]) return;
  const rowTop = tiles[index].element.offsetTop;
  const getDistance = (otherIndex) => Math.abs(tiles[otherIndex].element.offsetLeft - offsetLeft);
  const isInRow = (otherIndex) => tiles[otherIndex]?.element.offsetTop === rowTop;
  while (isInRow(index + direction) && getDistance(index + direction) < getDistance(index)) index += direction;
  selectTile(index);
}

function isCurrentInView() {
  const { top, bottom } = tiles[currentIndex].element.getBoundingClientRect();
  const view = getElement("grid").getBoundingClientRect();
  return bottom > view.top && top < view.bottom;
}

function decideCurrent(choice) {
  decisions.decide([[tiles[currentIndex].id, choice]]);
  selectTile(currentIndex + 1);
}

function addThumbnail(tile, choice) {
  if (!choice || choice.keep || !tile?.image) return choice;
  return { ...choice, picture: tile.element.dataset.smallThumbnail || tile.image.src.split(",")[1] };
}

function downloadChoices(records) {
  const tilesById = new Map(tiles.map((tile) => [tile.id, tile]));
  const content = {
    format_version: pageData.formatVersion,
    choices: Object.fromEntries(records.map(([id, [choice]]) => [id, addThumbnail(tilesById.get(id), choice)])),
    timestamps: Object.fromEntries(records.map(([id, [, timestamp]]) => [id, timestamp])),
    cutouts: tiles.slice(0, pageData.cutoutCount).map((tile) => tile.id),
  };
  const text = JSON.stringify(content, null, 1);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  link.download = "choices.json";
  link.click();
}

// An action may return a message to show.
const actions = {
  keep() {
    const category = getCategory(tiles[currentIndex]);
    // An earlier round may have dropped it under a class that this library lacks, which a build would refuse.
    if (classes.has(category)) decideCurrent({ keep: true, category });
    else actions.relabel();
  },
  drop: () => decideCurrent({ keep: false, category: getCategory(tiles[currentIndex]) }),
  forget: () => decideCurrent(null),
  relabel: () => chooser.open(getCategory(tiles[currentIndex])),
  keepRest() {
    const section = tiles[currentIndex].element.parentElement;
    const sectionTiles = tiles.filter((tile) => tile.element.parentElement === section);
    const undecided = sectionTiles.filter((tile) => !decisions.getChoice(tile.id) && classes.has(tile.category));
    decisions.decide(undecided.map(({ id, category }) => [id, { keep: true, category }]));
    selectTile(tiles.indexOf(sectionTiles.at(-1)) + 1);
  },
  undo() {
    const id = decisions.latestId;
    if (id === undefined) return;
    decisions.undo();
    selectTile(findTileIndex(id));
  },
  save() {
    downloadChoices(decisions.listRecords());
    decisions.markSaved();
    // A page is not told where a download went, or whether it was canceled.
    return "Look for choices.json in your downloads. If there are several, use the newest.";
  },
};

function runAction(action) {
  decisions.refresh();
  const message = action();
  renderState();
  if (message) getElement("notice").textContent = message;
}

/** After scrolling away, a key only brings the selected cut-out back: the user may have had another in mind. */
function runActionIfInView(action) {
  if (isCurrentInView()) {
    runAction(action);
    return;
  }
  selectTile(currentIndex);
  getElement("notice").textContent = "The selected cut-out was out of view, so nothing changed. Press the key again.";
}

const keys = new Map(Object.entries({
  k: () => runActionIfInView(actions.keep),
  d: () => runActionIfInView(actions.drop),
  delete: () => runActionIfInView(actions.drop),
  x: () => runActionIfInView(actions.forget),
  a: () => runActionIfInView(actions.keepRest),
  r: () => runActionIfInView(actions.relabel),
  u: () => runAction(actions.undo),
  s: (event) => event.repeat || runAction(actions.save),
  arrowleft: () => selectTile(currentIndex - 1),
  arrowright: () => selectTile(currentIndex + 1),
  arrowup: () => moveByRow(-1),
  arrowdown: () => moveByRow(1),
  home: () => selectTile(0),
  end: () => selectTile(tiles.length - 1),
}));

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || chooser.isOpen) return;
  // On a keyboard of another script, use the physical key's Latin letter.
  const letter = /^[ -~]+$/.test(event.key) ? event.key : event.code.replace("Key", "");
  const handler = keys.get(letter.toLowerCase());
  if (!handler) return;
  event.preventDefault();
  handler(event);
});
// A decision advances the selection, so the second click of a double click would decide a cut-out not yet seen.
const isRepeatedClick = (event) => event.detail > 1;
for (const [id, action] of Object.entries(actions)) {
  getElement(id).addEventListener("click", (event) => {
    if (action === actions.undo || !isRepeatedClick(event)) runAction(action);
  });
}
getElement("grid").addEventListener("click", (event) => {
  // The Relabel dialog closes at the first click, and the second lands on the grid.
  if (isRepeatedClick(event)) return;
  const element = event.target.closest("figure");
  if (element) selectTile(findTileIndex(element.dataset.id));
});
addEventListener("storage", () => {
  decisions.refresh();
  renderState();
});
addEventListener("beforeunload", (event) => {
  // Each tab's own history preserves its selection through a reload.
  history.replaceState(tiles[currentIndex].id, "");
  if (decisions.hasUnsaved) event.preventDefault();
});

// The browser would scroll back to where it was, away from the selected cut-out.
history.scrollRestoration = "manual";
renderState();
selectTile(findTileIndex(history.state ?? decisions.latestId));
