// Registers the sidebar panel and the nodes' plan line.

import { app } from "../../scripts/app.js";
import { element } from "./elements.js";
import { followPrompts } from "./own_prompts.js";
import { createPanel } from "./panel.js";

app.registerExtension({
  name: "Distri",
  setup() {
    const href = new URL("distri.css", import.meta.url);
    document.head.append(element("link", { rel: "stylesheet", href }));

    const panel = createPanel();
    app.extensionManager.registerSidebarTab({
      id: "distri",
      type: "custom",
      title: "Distri",
      tooltip: "Distri: what your cards gain",
      icon: "pi pi-server",
      render: panel.show,
      destroy: panel.hide,
    });
    followPrompts();
  },
});
