// What the tab says when no run has anything for it.

import { h } from "./dom.js";

const EXAMPLE = `from lightning.pytorch import Trainer
from lightning_nanguard import NaNGuard

Trainer(callbacks=[NaNGuard()]).fit(model)`;

export function createEmpty() {
  return h(
    "section.card.empty",
    { hidden: true },
    h("h1", "No NaNGuard data yet"),
    h("p", "Add the callback to your trainer. This page fills in by itself once the run has written its first steps."),
    h("pre", EXAMPLE),
    h("p", "If it is there already, check that"),
    h(
      "ul",
      h("li", "the trainer has a ", h("code", "TensorBoardLogger"), ", as it does by default;"),
      h(
        "li",
        h("code", "--logdir"),
        " is that logger's folder, or one above it: ",
        h("code", "lightning_logs"),
        " by default.",
      ),
    ),
  );
}
