"""A script that prints what Python has told it about itself."""

import json
import pickle
import sys

import __main__


class Point:
    pass


rate: float = 0.1
pickle.loads(pickle.dumps(Point()))
module = [sorted(globals()), vars(__main__) is globals(), list(__main__.__annotations__), type(__loader__).__name__]
print(json.dumps([sys.argv, sys.path[0], __name__, __file__, __package__, *module]))
