"""The names of a layer's repeated calls."""

CALLS_NAMED = 64
LAST_CALL = f"@{CALLS_NAMED}"
SHARED_NAME = f"A name that ends in {LAST_CALL} stands for that call of its layer and for every later one in the pass."


class CallNames:
    """The names of the calls of each layer within one pass: `fc`, `fc@2`, and so on up to a bound."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}

    def name(self, layer: str) -> str:
        count = self.counts[layer] = min(self.counts.get(layer, 0) + 1, CALLS_NAMED)
        return layer if count == 1 else f"{layer}@{count}"
