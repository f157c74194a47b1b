// Puts the folder before a template's file name in Distri Load Model, once the file is there.
//
// ComfyUI offers a download only if a widget's value is the bare name in `properties.models`, and
// calls a file missing unless that value is in the widget's list, whose names have a folder.

import { app } from "../../scripts/app.js";

const LOADER = "DistriLoadModel";

const nameWidget = (node) => node.widgets.find(({ name }) => name === "model_name");

function addFolder(node, names) {
  const widget = nameWidget(node);
  const file = node.properties.models?.find(({ name }) => name === widget.value);
  if (!file) return;
  const listedName = `${file.directory}/${file.name}`;
  if (names.includes(listedName)) widget.value = listedName;
}

app.registerExtension({
  name: "Distri.ModelNames",
  beforeRegisterNodeDef(nodeType, { name }) {
    if (name !== LOADER) return;
    nodeType.prototype.refreshComboInNode = function (definitions) {
      addFolder(this, definitions[LOADER].input.required.model_name[0]);
    };
  },
  loadedGraphNode(node) {
    if (node.type === LOADER) addFolder(node, nameWidget(node).options.values);
  },
});
