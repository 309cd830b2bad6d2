import type { SavedRow } from "../api/types";
import { startText } from "../controls/wording";
import { savedGroups, savedStops } from "../state/savedStops";
import { pickProgram, programId } from "../state/session";
import { placeText } from "../text/places";
import { capitalised } from "../text/sentences";
import { Dialog, dialog, openDialog } from "../widgets/Dialog";
import { Icon } from "../widgets/Icon";

export function showSavedStops(): void {
  openDialog(
    <Dialog title="Saved stops" wide>
      <SavedList />
    </Dialog>,
  );
}

export function SavedList() {
  const { folders = [], notices = [] } = savedStops.value ?? {};
  return (
    <div class="saved-stops">
      <ul aria-label="Saved stops">
        {savedGroups.value.map((parts) => (
          <Entry key={parts[0]?.id} parts={parts} />
        ))}
      </ul>
      {notices.map((text) => (
        <p key={text} class="caveat">
          <Icon name="warning" /> {text}
        </p>
      ))}
      <p class="muted">New stops in {folders.join(" and ")} are listed as they come.</p>
    </div>
  );
}

/** A job's stop opens at the rank where its fault began. */
function Entry({ parts }: { parts: readonly SavedRow[] }) {
  const main = parts.find((part) => part.has_origin) ?? (parts[0] as SavedRow);
  const problems = parts.filter((part) => part.problem);
  const open = () => {
    pickProgram(main.id);
    dialog.value = null;
  };
  return (
    <li>
      <button
        type="button"
        disabled={!main.can_open}
        aria-current={parts.some((part) => part.id === programId.value)}
        onClick={open}
      >
        <i class={`light ${main.is_fault ? "failed" : main.can_open ? "paused" : ""}`} />
        <span class="saved-line">
          <b class="clipped" title={main.text}>
            {main.can_open ? main.text : "Cannot be opened"}
          </b>
          {main.can_open && <span>step {main.step}</span>}
          {main.line && <span class="clipped">{placeText(main.line)}</span>}
          {main.rank !== null && <span>{ranksText(main, parts.length)}</span>}
        </span>
        <span class="muted">{startText(main.time)}</span>
        <span class="saved-place muted clipped" title={main.path}>
          {[main.name, main.place].filter(Boolean).join(" · ")}
        </span>
      </button>
      {problems.map(({ id, problem }) => (
        <p key={id} class="problem">
          {capitalised(problem)}
        </p>
      ))}
    </li>
  );
}

function ranksText({ rank, ranks, has_origin }: SavedRow, parts: number): string {
  const saved = parts === ranks ? `all ${ranks} ranks saved` : `${parts} of ${ranks} ranks saved`;
  return has_origin || parts === 1 ? `rank ${rank}, ${saved}` : saved;
}
