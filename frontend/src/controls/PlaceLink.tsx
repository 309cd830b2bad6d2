import { visitInStop } from "../state/selection";
import { type Place, placeText } from "../text/places";
import { Button } from "../widgets/Button";

export function PlaceLink({ place, onClick = () => visitInStop(place) }: { place: Place; onClick?: () => void }) {
  return (
    <Button kind="link" title={`${place.file}:${place.line}`} onClick={onClick}>
      {placeText(place)}
    </Button>
  );
}
