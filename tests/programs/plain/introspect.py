"""A script that prints what Python has told it about itself."""

import json
import pickle
import sys

import __main__


class Point:
    pass


pickle.loads(pickle.dumps(Point()))
print(json.dumps([sys.argv, sys.path[0], __name__, __file__, __package__, vars(__main__) is globals()]))
