import { render as mount } from "preact";
import { App } from "./App";
import { listenForShortcuts } from "./controls/shortcuts";
import { borrowFonts } from "./host/fonts";
import { followHost } from "./host/frame";
import { followComparisons } from "./state/comparing";
import { followRestarts } from "./state/lostBreakpoints";
import { followStops } from "./state/selection";
import { followServer } from "./state/session";
import styles from "./styles/index.css";

/** TensorBoard calls this once, inside the tab's iframe. */
export function render(): void {
  const sheet = document.createElement("style");
  sheet.textContent = styles;
  document.head.append(sheet);
  borrowFonts();
  followHost();
  followStops();
  followServer();
  followRestarts();
  followComparisons();
  listenForShortcuts();
  mount(<App />, document.body.appendChild(document.createElement("div")));
}
