import { computed } from "@preact/signals";
import { GraphView } from "./graph/GraphView";
import { HealthView } from "./health/HealthView";
import { LiveView } from "./live/LiveView";
import { AboutView } from "./saved/AboutView";
import { offeredViews, type View, view, widened } from "./state/selection";
import { program, programKey } from "./state/session";
import { TimelineView } from "./timeline/TimelineView";
import { Viewer } from "./viewer/Viewer";
import { Button } from "./widgets/Button";

const CONTENTS = {
  Tensor: Viewer,
  Live: LiveView,
  Health: HealthView,
  Timeline: TimelineView,
  Graph: GraphView,
  About: AboutView,
};
const findingCount = computed(() => program.value?.finding_count ?? 0);

function show(name: View): void {
  view.value = name;
}

function onKeyDown(event: KeyboardEvent): void {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const views = offeredViews.value;
  const next = move && views.at((views.indexOf(view.value) + move) % views.length);
  if (!next) return;
  show(next);
  document.getElementById(`view-${next}`)?.focus();
}

function toggleWidth(): void {
  widened.value = !widened.value;
}

/** The middle of the tab. Only the view on screen exists, so the others ask nothing of the program. */
export function Views() {
  const Content = CONTENTS[view.value];
  return (
    <main>
      <header class="tabs">
        <div role="tablist" aria-label="Views" onKeyDown={onKeyDown}>
          {offeredViews.value.map((name) => (
            <button
              key={name}
              id={`view-${name}`}
              type="button"
              role="tab"
              aria-selected={name === view.value}
              tabIndex={name === view.value ? 0 : -1}
              onClick={() => show(name)}
            >
              {name}
              {name === "Health" && findingCount.value > 0 && <span class="badge alarm">{findingCount.value}</span>}
            </button>
          ))}
        </div>
        <Button kind="quiet" icon="fit" label="Hide the side panes" pressed={widened.value} onClick={toggleWidth} />
      </header>
      <div class="view" role="tabpanel" aria-labelledby={`view-${view.value}`}>
        <Content key={programKey.value} />
      </div>
    </main>
  );
}
