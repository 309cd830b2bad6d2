import { useState } from "preact/hooks";
import { get } from "../api/client";
import { useFetched } from "../state/fetched";
import { visit } from "../state/selection";
import { aboutProgram } from "../state/session";
import { fileName } from "../text/places";
import { Dialog, dialog } from "../widgets/Dialog";

function open(file: string): void {
  visit({ file, line: 0 });
  dialog.value = null;
}

/** Any file that the program has loaded can take a breakpoint, though no tensor has led there yet. */
export function OpenFileDialog() {
  const [text, setText] = useState("");
  const found = useFetched(
    aboutProgram(
      "files",
      () => text,
      (program) => get("files", { program, text: text || " " }),
    ),
  );
  const paths = found.value?.paths ?? [];
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.key === "Enter" && paths[0] && !found.busy) open(paths[0]);
  };
  return (
    <Dialog title="Open a file of the program" wide>
      <input
        type="search"
        aria-label="Words in the file's path"
        placeholder="Words in its path, such as: gpt2 modeling"
        spellcheck={false}
        value={text}
        onInput={(event) => setText(event.currentTarget.value)}
        onKeyDown={onKeyDown}
      />
      <div class="found-files" aria-busy={found.busy}>
        {paths.map((path) => (
          <button key={path} type="button" class="row" title={path} onClick={() => open(path)}>
            <span class="name clipped">{fileName(path)}</span>
            <span class="op clipped">{path.slice(0, -fileName(path).length).replace(/^.*-packages[\\/]/, "")}</span>
          </button>
        ))}
        {!paths.length && !found.busy && <p class="hint">{found.error ?? "The program has loaded no such file."}</p>}
      </div>
    </Dialog>
  );
}
