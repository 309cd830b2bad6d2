import { useMemo, useRef } from "preact/hooks";
import { get } from "../api/client";
import type { Source } from "../api/types";
import { LINE_ACTIONS, run, titleOf } from "../controls/actions";
import { useFetched } from "../state/fetched";
import { isConnected } from "../state/following";
import { placeOf, shownPlace, visit } from "../state/selection";
import { aboutProgram, isSaved, program } from "../state/session";
import { fileName } from "../text/places";
import { Button } from "../widgets/Button";
import { openDialog } from "../widgets/Dialog";
import { Select } from "../widgets/fields";
import { VirtualList } from "../widgets/VirtualList";
import { highlight } from "./highlight";
import { OpenFileDialog } from "./OpenFileDialog";
import { SourceLine } from "./SourceLine";

const LINE_PIXELS = 19;

export function SourcePane() {
  const files = program.value?.files ?? [];
  // A stop or a tensor that has no line leaves the file as it is.
  const lastFile = useRef<string | undefined>(undefined);
  const file = shownPlace.value?.file ?? files.find((each) => each === lastFile.current) ?? files[0];
  lastFile.current = file;
  const sent = file !== undefined && files.includes(file);
  // A program sends a library's file only when it is asked for.
  const obtainable = sent || (!!program.value?.capabilities.sends_sources && isConnected(program.value));
  const source = useFetched(
    file !== undefined && obtainable
      ? aboutProgram(
          file,
          (shown) => shown.source_version,
          (program) => get("source", { program, file }),
        )
      : null,
  );
  const textOf = (path: string) =>
    files.some((other) => other !== path && fileName(other) === fileName(path)) ? path : fileName(path);
  return (
    <section class="source" aria-label="Source">
      <header title={file}>
        <span class="heading">Source</span>
        {file !== undefined && (
          <Select
            label="File"
            value={file}
            options={sent ? files : [file, ...files]}
            textOf={textOf}
            onChange={(chosen) => visit({ file: chosen, line: 0 })}
          />
        )}
        {program.value?.capabilities.breaks_on_lines && <LineControls />}
      </header>
      {file === undefined && (
        <p class="hint">{isSaved.value ? "This stop has" : "The program has sent"} no source files.</p>
      )}
      {file !== undefined && !obtainable && (
        <p class="hint">
          {isSaved.value ? "This stop does not hold" : "The program did not send"} {file}. Choose another file above.
        </p>
      )}
      {source.error && <p class="hint problem">{source.error}</p>}
      {file !== undefined && obtainable && source.value && <Listing key={file} file={file} source={source.value} />}
    </section>
  );
}

function LineControls() {
  const isThere = !!program.value && isConnected(program.value);
  return (
    <span class="buttons line-controls">
      <Button
        kind="quiet"
        icon="search"
        label="Open another file"
        disabled={!isThere}
        onClick={() => openDialog(<OpenFileDialog />)}
      />
      <span class="grow" />
      {LINE_ACTIONS.map((each) => (
        <Button
          key={each.name}
          kind="quiet"
          icon={each.icon}
          label={each.name}
          title={`${each.name}: ${titleOf(each)}`}
          disabled={!each.enabled.value}
          onClick={() => run({ action: each.action })}
        />
      ))}
    </span>
  );
}

function Listing({ file, source }: { file: string; source: Source }) {
  const code = useMemo(() => source.lines.map((line) => line.replace(/\r?\n$/, "")).join("\n"), [source]);
  const lines = useMemo(() => highlight(code, true), [code]);
  const place = shownPlace.value;
  const stop = program.value?.stop ?? null;
  const stopPlace = placeOf(stop);
  const pointed = place?.file === file ? place.line : 0;
  // A file opens at its model, not at its imports. After that only a pointed line moves it.
  const opened = useRef(false);
  const firstWithTensors = opened.current ? 0 : Number(Object.keys(source.tensors_by_line)[0] ?? 0);
  opened.current ||= pointed > 0;
  const executable = useMemo(() => new Set(source.executable), [source]);
  const { can_pause, breaks_on_lines } = program.value?.capabilities ?? {};
  const circleOn = (line: number) =>
    executable.has(line) ? "line" : can_pause && !breaks_on_lines && source.tensors_by_line[line] ? "tensors" : null;
  const row = (index: number) => (
    <SourceLine
      key={index}
      file={file}
      number={index + 1}
      pieces={lines[index] ?? []}
      tensors={source.tensors_by_line[index + 1] ?? []}
      circle={circleOn(index + 1)}
      pointed={pointed === index + 1}
      stopped={stopPlace?.file === file && stopPlace.line === index + 1}
    />
  );
  return (
    <VirtualList
      count={lines.length}
      rowHeight={LINE_PIXELS}
      row={row}
      reveal={{
        index: (pointed || firstWithTensors) - 1,
        key: pointed ? `${pointed}:${program.value?.last_stop?.id}` : "opening",
        centred: true,
      }}
      attributes={{ role: "list", tabIndex: 0, "aria-label": fileName(file) }}
    />
  );
}
