import { BreakpointList } from "./breakpoints/BreakpointList";
import { ComparisonPage } from "./comparing/ComparisonPage";
import { Alerts, Notices } from "./controls/Notices";
import { RunKeys } from "./controls/RunKeys";
import { StatusBar } from "./controls/StatusBar";
import { StopCard } from "./controls/StopCard";
import { TokenPage } from "./controls/TokenPage";
import { Toolbar } from "./controls/Toolbar";
import { Welcome } from "./controls/Welcome";
import { LogPanel } from "./expressions/LogPanel";
import { WatchPanel } from "./expressions/WatchPanel";
import { remembered } from "./host/remembered";
import { LocalsPanel } from "./locals/LocalsPanel";
import { CallStack } from "./source/CallStack";
import { SourcePane } from "./source/SourcePane";
import { comparing } from "./state/comparing";
import { widened } from "./state/selection";
import { needsToken, programId } from "./state/session";
import { TensorTree } from "./tree/TensorTree";
import { Views } from "./Views";
import { dialog } from "./widgets/Dialog";
import { Menu } from "./widgets/Menu";
import { Splitter } from "./widgets/Splitter";
import { Tooltip } from "./widgets/Tooltip";

const leftShare = remembered("left", 0.22);
const rightShare = remembered("right", 0.315);

export function App() {
  return (
    <div class="app">
      {!needsToken.value && <Alerts />}
      <Page />
      <Menu />
      <OpenDialog />
      <Tooltip />
    </div>
  );
}

function Page() {
  if (needsToken.value) return <TokenPage />;
  if (comparing.value) return <ComparisonPage runs={comparing.value} />;
  return programId.value === undefined ? <Welcome /> : <Workbench />;
}

function OpenDialog() {
  return dialog.value;
}

function Workbench() {
  return (
    <>
      <Toolbar />
      <StopCard />
      <Notices />
      <Columns />
      <StatusBar />
    </>
  );
}

function Columns() {
  return (
    <div class={`columns ${widened.value ? "widened" : ""}`}>
      <aside style={{ width: `${leftShare.value * 100}%` }}>
        <TensorTree />
        <LocalsPanel />
        <BreakpointList />
        <RunKeys />
      </aside>
      <Splitter label="Width of the tensor list" share={leftShare} direction={1} />
      <Views />
      <Splitter label="Width of the source" share={rightShare} direction={-1} />
      <aside style={{ width: `${rightShare.value * 100}%` }}>
        <SourcePane />
        <CallStack />
        <WatchPanel />
        <LogPanel />
      </aside>
    </div>
  );
}
