import { computed } from "@preact/signals";
import { useMemo, useRef, useState } from "preact/hooks";
import { unpack } from "../api/cells";
import type { Frame, ProgramState } from "../api/types";
import { run } from "../controls/actions";
import { finiteRange, scaleFor } from "../drawing/colours";
import { tensors } from "../state/catalog";
import { canResume } from "../state/commands";
import { isConnected } from "../state/following";
import { openInViewer, pinned, togglePin } from "../state/selection";
import { program } from "../state/session";
import { Button } from "../widgets/Button";
import { Empty } from "../widgets/Empty";
import { Slider } from "../widgets/fields";
import { openMenu } from "../widgets/Menu";
import { useSize } from "../widgets/useSize";
import { layOutCards } from "./cards";
import { choices, type Settings, settingsFor } from "./choices";
import { LiveControls } from "./LiveControls";
import { RecordButton, Recordings } from "./Recorder";
import { type Painted, SectionCard } from "./SectionCard";
import { type Source, sourcesOf } from "./sources";
import { useFrames } from "./useFrames";
import { useThrottled } from "./useThrottled";

// Laying out every caption costs as much as drawing the pictures, and nobody reads 30 numbers a second.
const CAPTION_MS = 200;

const sources = computed(() => sourcesOf(tensors.value, pinned.value));
const source = computed(() => {
  const chosen = choices.value.source;
  return chosen && sources.value.has(chosen) ? chosen : ([...sources.value.keys()][0] as Source);
});

export function LiveView() {
  return (
    <div class="live">
      <LiveControls source={source.value} sources={[...sources.value.keys()]} />
      <Sections />
      <Recordings />
    </div>
  );
}

function paint(frame: Frame | null, { map, centred, shared_range }: Settings["colours"]): Map<string, Painted> {
  const parts = (frame?.sections ?? []).map((section) => ({
    section,
    cells: section.picture && unpack(section.picture),
  }));
  const mapped = parts.flatMap(({ section, cells }) => (cells && section.style !== "rgb" ? [cells.numbers] : []));
  const shared = shared_range ? finiteRange(mapped) : null;
  return new Map(
    parts.map((part) => {
      const scale = scaleFor(shared ?? finiteRange([part.cells?.numbers ?? []]), map, centred);
      return [part.section.name, { ...part, scale }];
    }),
  );
}

function whyNoPicture(shown: ProgramState | null, held: boolean): string {
  if (held || !shown || !isConnected(shown)) return "Not captured in this frame";
  return shown.stop ? "Captured when the program runs on" : "Waiting for a frame…";
}

function openCardMenu(event: MouseEvent, name: string): void {
  openMenu(event, name, [
    { label: "Open in the viewer", run: () => openInViewer(name) },
    { label: pinned.value.includes(name) ? "Unpin from Live" : "Pin to Live", run: () => togglePin(name) },
  ]);
}

function Sections() {
  const scroller = useRef<HTMLDivElement>(null);
  const view = useSize(scroller);
  const [scrolled, setScrolled] = useState(0);
  const [at, setAt] = useState<number | null>(null);
  const names = sources.value.get(source.value) ?? [];
  const layout = layOutCards(names.length, choices.value.size, view, scrolled);
  const settings = settingsFor(names.slice(layout.first, layout.end));
  const { frame, number, oldest, newest, problem } = useFrames(settings, at);
  const painted = useMemo(() => paint(frame, settings.colours), [frame, settings.colours]);
  const captioned = useThrottled(painted, CAPTION_MS);
  const waiting = whyNoPicture(program.value, at !== null || !settings.fps);
  const grid = {
    height: `${layout.totalHeight}px`,
    paddingTop: `${(layout.first / layout.across) * layout.height}px`,
    gridTemplateColumns: `repeat(${layout.across}, ${layout.width}px)`,
    gridAutoRows: `${layout.height}px`,
  };
  const lacking = names.length > 0 && !settings.tensors.some((name) => painted.has(name));
  return (
    <>
      {lacking && program.value?.stop && at === null && (
        <div class="notice">
          <span class="grow">Paused. Frames are captured while the program trains.</span>
          <Button disabled={!canResume.value} onClick={() => run({ action: "steps", steps: 3 })}>
            Train 3 steps
          </Button>
          <Button disabled={!canResume.value} onClick={() => run({ action: "continue" })}>
            Keep training
          </Button>
        </div>
      )}
      <div ref={scroller} class="cards" onScroll={(event) => setScrolled(event.currentTarget.scrollTop)}>
        {names.length ? (
          <div style={grid}>
            {settings.tensors.map((name) => (
              <SectionCard
                key={name}
                name={name}
                painted={painted.get(name)}
                captioned={captioned.get(name)}
                waiting={waiting}
                onOpen={() => openInViewer(name)}
                onMenu={(event) => openCardMenu(event, name)}
              />
            ))}
          </div>
        ) : (
          <NothingToShow />
        )}
      </div>
      <div class="bar timeline">
        <b role="status" aria-live="off" aria-label="Frame">
          {frame ? `step ${frame.step}${frame.batch === null ? "" : `, evaluation batch ${frame.batch}`}` : "no frame"}
        </b>
        <Slider label="Recent frames" value={at ?? number} min={oldest} max={newest} onChange={setAt} />
        {problem && <span class="problem clipped">{problem}</span>}
        {!settings.fps && <span class="tag">frozen</span>}
        <Button disabled={at === null} onClick={() => setAt(null)}>
          Back to live
        </Button>
        <RecordButton settings={settings} source={source.value} />
      </div>
    </>
  );
}

function NothingToShow() {
  return tensors.value.length ? (
    <Empty title="Nothing is pinned">
      <p>Right-click any tensor in the list or the graph, and choose Pin to Live.</p>
    </Empty>
  ) : (
    <Empty title="No tensors yet">
      <p>Sections appear here as soon as the program calls its model or hands arrays to Beholder.</p>
    </Empty>
  );
}
