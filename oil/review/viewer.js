// The viewer: the selected cut-out enlarged, and pasted on a person.
// The scene's lengths are in meters, with y negative upwards.

const WAIST_METERS = 1;
// How far a paste extends past the person's center, so that even a truck leaves part of the person visible.
const OVERLAP_METERS = 0.12;

function setBox(element, box) {
  for (const [name, value] of Object.entries(box)) element.setAttribute(name, value);
}

/** Return the height as `OccluderClass.get_height_meters` does. Relabeling changes it, so it is not precomputed. */
function computeHeightMeters(occluderClass, aspect) {
  if (!occluderClass.hasSize) return occluderClass.metersIfSquare / Math.sqrt(aspect);
  return occluderClass.isStrong ? occluderClass.metersIfSquare : occluderClass.metersIfSquare / Math.max(aspect, 1);
}

function computeLifeSizeBox(occluderClass, aspect) {
  const height = computeHeightMeters(occluderClass, aspect);
  const [minElevation, maxElevation] = occluderClass.isStrong ? [0, 0] : occluderClass.elevation;
  const center = Math.min(Math.max(WAIST_METERS, minElevation), maxElevation);
  const bottom = Math.max(center - height / 2, 0);
  return { x: -OVERLAP_METERS, y: -bottom - height, width: height * aspect, height };
}

class Viewer {
  #occluderClass;

  constructor(cropMeters) {
    setBox(getElement("crop"), { x: -cropMeters / 4, y: -cropMeters, width: cropMeters / 2, height: cropMeters });
    getElement("onDark").addEventListener("load", () => this.#paste());
  }

  /** Show a cut-out. `thumbnail` and `pedestrian` are data URLs. Any argument may be undefined. */
  show(thumbnail, occluderClass, pedestrian) {
    this.#occluderClass = occluderClass;
    for (const image of [getElement("onDark"), getElement("onLight")]) {
      image.hidden = !thumbnail;
      if (thumbnail) image.src = thumbnail;
    }
    getElement("plainFigure").style.display = pedestrian ? "none" : "";
    getElement("pedestrian").style.display = pedestrian ? "" : "none";
    if (pedestrian) getElement("pedestrian").setAttribute("href", pedestrian);
    this.#paste();
  }

  #paste() {
    const image = getElement("onDark");
    const isReady = this.#occluderClass && !image.hidden && image.complete && image.naturalWidth > 0;
    getElement("pasted").style.display = isReady ? "" : "none";
    if (!isReady) return;
    getElement("pasted").setAttribute("href", image.src);
    setBox(getElement("pasted"), computeLifeSizeBox(this.#occluderClass, image.naturalWidth / image.naturalHeight));
  }
}
