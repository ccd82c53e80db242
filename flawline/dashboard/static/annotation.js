// The Annotate page: opening an image, listing its shapes and proposals, and saving it.
import { $, createElement, getJson, postRequest, showToast, startPolling, withErrorToast } from "./common.js";
import { ImageLibrary } from "./image_library.js";
import { decodeImage, decodeShape, encodeShape } from "./masks.js";
import { renderPreview } from "./preview.js";
import { ShapeEditor } from "./shape_editor.js";

const PREVIEW_INTERVAL_MS = 500;
const CAPTURE_INTERVAL_MS = 250;
const BUTTON_ZOOM_FACTOR = 1.5;
const LIVE_HINT =
  "This is the live image. Capture good frames while good product passes, and frames with defects one by one.";
const TOOL_HINTS = {
  select: "Drag a shape or its corners, or drag the image to pan. Click a proposal to accept it.",
  box: "Drag a tight box around each defect. Anything outside the shapes is taught as good.",
  polygon: "Click around a defect. Click the first point, or press Enter, to close the outline.",
  brush: "Paint over a defect. A stroke that touches the selected one extends it.",
  eraser: "Erase from painted shapes and accepted proposals.",
};

const { product, isRunning } = $("#sources").dataset;
const editor = new ShapeEditor($("#editor"));
const library = new ImageLibrary(product, openImage);
const saveForm = $("#save-form");
const goodForm = $("#good-form");
/** The server's description of the open image, or null while the live image is shown. */
let draft = null;
/** The series of good frames that is being captured, if any. */
let captureSeries = null;
let openRequestCount = 0;

const postImageRequest = (action, payload) => postRequest(`/api/images/${action}`, payload, { product });

const hasUnsavedEdits = () => Boolean(draft) && (editor.canUndo || saveForm.usage.value !== draft.usage);

const confirmDiscard = () => !hasUnsavedEdits() || confirm("Discard the changes to this image?");

const createButton = (text, ariaLabel, onclick) =>
  createElement("button", { ariaLabel, title: ariaLabel, onclick }, text);

function createShapeRow(shape, index) {
  const input = createElement("input", {
    value: shape.label,
    maxLength: 64,
    placeholder: "Class",
    ariaLabel: `Class of shape ${index + 1}`,
    autocomplete: "off",
    onfocus: () => editor.selectedIndex !== index && editor.select(index),
    oninput: () => editor.setLabel(index, input.value),
  });
  input.setAttribute("list", "labels");
  const removeButton = createButton("✕", `Remove shape ${index + 1}`, () => editor.removeShape(index));
  return createElement("li", {}, createElement("b", {}, index + 1), input, removeButton);
}

function createProposalRow(proposal, index) {
  return createElement(
    "li",
    {},
    createElement("span", {}, `P${index + 1} ${proposal.label}`),
    createButton("✓", `Accept proposal ${index + 1}`, () => editor.acceptProposals([proposal])),
    createButton("✕", `Dismiss proposal ${index + 1}`, () => editor.dismissProposals([proposal])),
  );
}

function renderControls() {
  for (const control of $("#toolbar").children) control.disabled = !draft;
  for (const button of $("#toolbar").querySelectorAll("[data-tool]")) {
    button.ariaPressed = Boolean(draft) && button.dataset.tool === editor.tool;
  }
  for (const [index, row] of [...$("#shapes").children].entries()) {
    row.ariaCurrent = index === editor.selectedIndex;
    row.style.setProperty("--shape-color", editor.getColor(editor.shapes[index].label));
  }
  const isSavedAsGood = saveForm.usage.value === "teach" && !editor.shapes.length && !editor.proposals.length;
  saveForm.save.textContent = isSavedAsGood ? "Save as good" : "Save";
  $("#hint").textContent = draft ? TOOL_HINTS[editor.tool] : LIVE_HINT;
}

function renderPanel() {
  const savedTitle = draft?.saved_name && `Image ${draft.saved_name}`;
  $("#image-title").textContent = draft ? (savedTitle ?? `New image: ${draft.source}`) : "Live image";
  $("#shapes").replaceChildren(...(draft ? editor.shapes.map(createShapeRow) : []));
  $("#proposals ol").replaceChildren(...editor.proposals.map(createProposalRow));
  $("#proposals").hidden = !draft || !editor.proposals.length;
  $("#propose").hidden = !draft || editor.proposals.length > 0;
  $("#delete").hidden = !draft?.saved_name;
  saveForm.hidden = !draft;
  renderControls();
}

function setDraft(newDraft) {
  draft = newDraft;
  $("#editor").hidden = !draft;
  $("#preview").toggleAttribute("hidden", Boolean(draft));
  library.setCurrent(draft && (draft.saved_name ?? draft.source));
  renderPanel();
}

async function fetchProposals({ draft_id }) {
  return Promise.all((await postImageRequest("proposals", { draft_id })).map(decodeShape));
}

/** Open an image. A new image of the running product gets its proposals first, so that none is saved unseen. */
async function openImage(source, name = "") {
  if (!confirmDiscard()) return;
  const requestNumber = ++openRequestCount;
  const opened = await postImageRequest("open", { source, name });
  const shapes = await Promise.all(opened.shapes.map(decodeShape));
  const image = await decodeImage(opened.image);
  let proposals = [];
  if (isRunning && !opened.saved_name && !opened.is_labelled_file) {
    await withErrorToast(async () => (proposals = await fetchProposals(opened)))();
  }
  if (requestNumber !== openRequestCount) return; // a slow reply must not replace an image that was opened later
  saveForm.usage.value = opened.usage;
  setDraft(opened);
  editor.openImage(image, shapes);
  editor.showProposals(proposals);
}

async function showProposals() {
  const requestedDraft = draft;
  const proposals = await fetchProposals(draft);
  if (draft !== requestedDraft) return;
  editor.showProposals(proposals);
  if (!editor.proposals.length) showToast("The running recipe finds nothing more in this image.");
}

async function saveImage() {
  editor.finishPolygon();
  const usage = saveForm.usage.value;
  if (usage === "teach" && editor.proposals.length) throw new Error("Accept or dismiss the proposals first.");
  const payload = { draft_id: draft.draft_id, shapes: editor.shapes.map(encodeShape), usage };
  const { name } = await postImageRequest("save", payload);
  const knownLabels = [...$("#labels").options].map(({ value }) => value);
  const labels = new Set([...knownLabels, ...editor.shapes.map(({ label }) => label)]);
  $("#labels").replaceChildren(...[...labels].map((value) => createElement("option", { value })));
  setDraft(null);
  showToast(`Saved as image ${name}.`);
  await library.reload();
}

async function deleteImage() {
  const consequence = draft.is_labelled_file ? " Its original among the labelled images will be used again." : "";
  if (!confirm(`Delete image ${draft.saved_name}?${consequence}`)) return;
  await postImageRequest("delete", { draft_id: draft.draft_id });
  setDraft(null);
  await library.reload();
}

/** Save the next distinct frames as good, or stop doing so. */
async function toggleGoodCapture() {
  if (captureSeries) {
    captureSeries.targetCount = 0;
    return;
  }
  const buttonText = goodForm.start.textContent;
  captureSeries = { savedCount: 0, targetCount: goodForm.count.valueAsNumber };
  try {
    while (captureSeries.savedCount < captureSeries.targetCount) {
      goodForm.start.textContent = `Stop (${captureSeries.savedCount} of ${captureSeries.targetCount})`;
      const interval = new Promise((resolve) => setTimeout(resolve, CAPTURE_INTERVAL_MS));
      if ((await postImageRequest("capture-good")).name) {
        captureSeries.savedCount++;
        await library.reload();
      }
      await interval;
    }
    showToast(`Saved ${captureSeries.savedCount} frames as good. Look through them, and outline any defect.`);
  } finally {
    captureSeries = null;
    goodForm.start.textContent = buttonText;
  }
}

function handleKey(event) {
  const isInOtherField = event.target.matches("input, select") && !event.target.closest("#shapes");
  if (!draft || isInOtherField) return;
  if ((event.ctrlKey || event.metaKey) && event.key === "z") {
    event.preventDefault();
    editor.undo();
  } else if (event.key === "Escape") {
    $("#editor").focus();
    editor.cancel();
  } else if (event.key === "Enter" && !event.target.matches("button, a")) {
    editor.finishPolygon();
  } else if (event.key === "Delete" && editor.selectedIndex >= 0 && !event.target.matches("input")) {
    editor.removeShape(editor.selectedIndex);
  }
}

async function updatePreview() {
  const preview = !draft && (await getJson("/api/picture"));
  if (!preview) return;
  if (!isRunning) preview.defects = [];
  await renderPreview($("#preview"), preview, "image/jpeg", () => !draft);
}

editor.addEventListener("change", renderPanel);
editor.addEventListener("select", renderControls);
editor.addEventListener("add", () => {
  const input = $("#shapes").children[editor.selectedIndex].querySelector("input");
  input.focus();
  input.select();
});
for (const button of $("#toolbar").querySelectorAll("[data-tool]")) {
  button.onclick = () => {
    editor.tool = button.dataset.tool;
    renderControls();
  };
}
$("#brush-size").oninput = ({ target }) => (editor.brushScreenPx = target.valueAsNumber);
$("#zoom-in").onclick = () => editor.zoom(BUTTON_ZOOM_FACTOR);
$("#zoom-out").onclick = () => editor.zoom(1 / BUTTON_ZOOM_FACTOR);
$("#fit").onclick = () => editor.fit();
$("#undo").onclick = () => editor.undo();
$("#accept-all").onclick = () => editor.acceptProposals(editor.proposals);
$("#dismiss-all").onclick = () => editor.dismissProposals(editor.proposals);
$("#propose").onclick = withErrorToast(showProposals);
$("#capture").onclick = withErrorToast(() => openImage("camera"));
$("#part-form").onsubmit = withErrorToast(({ target }) => openImage("part", target.elements.namedItem("part").value));
$("#close").onclick = () => confirmDiscard() && setDraft(null);
$("#delete").onclick = withErrorToast(deleteImage);
goodForm.onsubmit = withErrorToast(toggleGoodCapture);
saveForm.onsubmit = withErrorToast(saveImage);
saveForm.usage.onchange = renderControls;
document.onkeydown = handleKey;
addEventListener("beforeunload", (event) => hasUnsavedEdits() && event.preventDefault());

const query = new URLSearchParams(location.search);
setDraft(null);
startPolling(PREVIEW_INTERVAL_MS, updatePreview);
withErrorToast(() => library.reload())();
if (query.has("source")) withErrorToast(() => openImage(query.get("source"), query.get("name") ?? ""))();
